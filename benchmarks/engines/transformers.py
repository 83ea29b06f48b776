"""transformers' batched `generate`, in fixed batches. Its setting is `batch`."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.engines.timing import in_fixed_batches, read_job, report

job = read_job()
torch.set_num_threads(job["threads"])
dtype = getattr(torch, job["variant"])
model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)


def answer_batch(prompts, length):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts])
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    tokens = model.generate(
        ids, attention_mask=mask, do_sample=False, min_new_tokens=length, max_new_tokens=length
    )
    return tokens.shape[1] - width


report(in_fixed_batches(answer_batch, job["settings"].get("batch", 32)), job)

"""onnxruntime-genai on its own builder's model, in fixed batches. Its setting is `batch`."""

import json

import numpy as np
import onnxruntime_genai as genai

from benchmarks.engines.timing import in_fixed_batches, read_job, report

PAD = 0  # The model's own also ends each turn, and would be taken for padding there.
LARGEST_BATCH = 32

job = read_job()
config = genai.Config(job["model"])
decoder = {"session_options": {"intra_op_num_threads": job["threads"]}}
config.overlay(json.dumps({"model": {"pad_token_id": PAD, "decoder": decoder}}))
model = genai.Model(config)


def answer_batch(prompts, length):
    width = max(map(len, prompts))
    settings = genai.GeneratorParams(model)
    total = width + length
    settings.set_search_options(
        batch_size=len(prompts), min_length=total, max_length=total, do_sample=False
    )
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array([p + [PAD] * (width - len(p)) for p in prompts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return len(generator.get_sequence(0)) - width


report(in_fixed_batches(answer_batch, job["settings"].get("batch", LARGEST_BATCH)), job)

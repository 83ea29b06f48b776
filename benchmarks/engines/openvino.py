"""OpenVINO GenAI's continuous batching.

Settings go to its scheduler, but for two. stateful=true takes `LLMPipeline` without paged
attention, a row at a time. drafts=N speculates N tokens from n-grams of the prompt.
"""

import numpy as np
import openvino
import openvino_genai

from benchmarks.engines.timing import read_job, report

BEST = {
    "max_num_seqs": 96,
    "max_num_batched_tokens": 1024,
    "enable_prefix_caching": True,
    "cache_size": 2,
}

job = read_job()
settings = BEST | job["settings"]
stateful, drafts = settings.pop("stateful", False), settings.pop("drafts", 0)
properties, fields = {"INFERENCE_NUM_THREADS": job["threads"]}, {"ignore_eos": True}
if drafts:
    properties["prompt_lookup"] = True
    fields |= {"num_assistant_tokens": drafts, "max_ngram_size": 3}

if stateful:
    properties["ATTENTION_BACKEND"] = "SDPA"
    pipeline = openvino_genai.LLMPipeline(job["model"], "CPU", **properties)
else:
    scheduler = openvino_genai.SchedulerConfig()
    for name, value in settings.items():
        setattr(scheduler, name, value)
    pipeline = openvino_genai.ContinuousBatchingPipeline(job["model"], scheduler, "CPU", properties)


def generate(prompts, lengths):
    inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    configs = [openvino_genai.GenerationConfig(max_new_tokens=n, **fields) for n in lengths]
    if stateful:
        return [len(result.tokens[0]) for result in map(pipeline.generate, inputs, configs)]
    return [len(result.m_generation_ids[0]) for result in pipeline.generate(inputs, configs)]


def answer_all(prompts, lengths):
    # It looks for cached prefixes as requests are added, so one must have run before the others.
    if len(prompts) > 1:
        generate(prompts[:1], [1])
    return generate(prompts, lengths)


report(answer_all, job)

"""OpenVINO GenAI's continuous batching. `settings` go to its scheduler."""

import numpy as np
import openvino
import openvino_genai

from benchmarks.engines.timing import read_job, report

job = read_job()
scheduler = openvino_genai.SchedulerConfig()
for name, value in job["settings"].items():
    setattr(scheduler, name, value)
pipeline = openvino_genai.ContinuousBatchingPipeline(
    job["model"], scheduler, "CPU", {"INFERENCE_NUM_THREADS": job["threads"]}
)


def generate(prompts, lengths):
    results = pipeline.generate(
        [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts],
        [openvino_genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for n in lengths],
    )
    return [len(result.m_generation_ids[0]) for result in results]


def answer_all(prompts, lengths):
    # It looks for cached prefixes as requests are added, so one must have run before the others.
    generate(prompts[:1], [1])
    return generate(prompts, lengths)


report(answer_all, job)

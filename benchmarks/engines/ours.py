"""onnxmill with its defaults. `settings` are request fields."""

import onnxmill
from benchmarks.engines.timing import read_job, report

job = read_job()
model = onnxmill.load(job["model"], threads=job["threads"])
fields = {"temperature": 0, "ignore_eos": True, **job["settings"]}


def answer_all(prompts, lengths):
    bodies = [{"prompt": p, "max_tokens": n} for p, n in zip(prompts, lengths, strict=True)]
    return [len(answer.token_ids) for answer in model.generate(bodies, **fields)]


report(answer_all, job)

"""onnxmill with its defaults.

A setting is an argument of `Model` (max_slots=32, chunk_size=128), a runtime flag
(kernels="stock"), a batch limit (speculates=false), a request field (temperature=0.8), or
schema=true for answers held to a schema.
"""

from dataclasses import replace
from inspect import signature

from benchmarks.engines.timing import read_job, report
from onnxmill.config.runtime import RuntimeSettings
from onnxmill.engine.model import Model

# Too long to finish, so that the answers keep their forced lengths.
_STEP = {
    "type": "object",
    "properties": {"step": {"type": "string"}, "value": {"type": "number"}},
    "required": ["step", "value"],
    "additionalProperties": False,
}
_ENDLESS_JSON = {
    "type": "json_schema",
    "json_schema": {"name": "steps", "schema": {"type": "array", "items": _STEP, "minItems": 100}},
}

job = read_job()
# Not `auto`, so that a missing library cannot pass for a slow one.
settings = {"kernels": "onnxmill", "temperature": 0, "ignore_eos": True, **job["settings"]}
if settings.pop("schema", False):
    settings |= {"response_format": _ENDLESS_JSON, "ignore_eos": False}


def take(names):
    return {name: settings.pop(name) for name in names if name in settings}


runtime = RuntimeSettings(**take(RuntimeSettings.model_fields))
model = Model(job["model"], job["threads"], **take(signature(Model).parameters), runtime=runtime)
model.limits = replace(model.limits, **take(vars(model.limits)))


def answer_all(prompts, lengths):
    bodies = [{"prompt": p, "max_tokens": n} for p, n in zip(prompts, lengths, strict=True)]
    return [len(answer.token_ids) for answer in model.generate(bodies, **settings)]


report(answer_all, job)

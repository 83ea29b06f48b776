"""Batch jobs for tests and benchmarks: prompts, a published model, and what came out."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from onnxmill.batch.merge import merge_job
from onnxmill.batch.plan import plan_job
from onnxmill.batch.runs import working_on
from onnxmill.batch.shards import answer_here
from onnxmill.config.job import JobParameters
from onnxmill.progress import silent
from onnxmill.store import open_storage, split_uri
from onnxmill.store.registry import Registry
from tests.support.registry import VALIDATION, provenance


def run_job(order, progress=silent):
    """The generate flow's stages, without Prefect."""
    job = plan_job(order)
    with working_on(order, job):
        answer_here(order, job, progress)
        return merge_job(order, job, progress)


def order_for(input, model, output, **fields):
    fields = {"threads": 1, "max_tokens": 6} | fields
    return JobParameters(input=str(input), model=str(model), output=str(output), **fields)


def changed(order, **fields):
    return order.model_copy(update=fields)


def publish(store, artifact, name="tiny"):
    """Put an artifact in a registry as `name:latest`, with no gate."""
    registry = Registry(str(store))
    with tempfile.TemporaryDirectory() as report:
        (Path(report) / "README.md").write_text("Not validated.")
        manifest = registry.publish(name, artifact, provenance(), VALIDATION, report=Path(report))
    registry.advance_tag(manifest, "latest")
    return manifest


def mixed_rows(count):
    """Greedy and sampled rows of uneven lengths. Every fiftieth is bad."""
    return [
        {
            "id": f"row-{index}",
            "prompt": f"Say {index} " + "again " * (index % 5),
            "max_tokens": -1 if index % 50 == 49 else 1 + index % 9,
            "temperature": index % 2,
        }
        for index in range(count)
    ]


def write_rows(uri, rows):
    storage, key = split_uri(uri)
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    storage.write(key, "".join(f"{line}\n" for line in lines).encode())
    return str(uri)


def lines_of(output, name="results.jsonl"):
    return [json.loads(line) for line in open_storage(output).read(name).splitlines()]


def outcomes(output):
    """Each row's id with its choices or its error code: results in order, then errors."""
    bodies = [
        (line["custom_id"], line["response"]["body"])
        for name in ("results.jsonl", "errors.jsonl")
        for line in lines_of(output, name)
    ]
    return [(id, body.get("choices") or body["error"]["code"]) for id, body in bodies]


def keys_in(uri):
    return [entry.key for entry in open_storage(uri).list()]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False

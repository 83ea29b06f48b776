"""Keeps `models prune` away from the version that an unfinished job needs."""

from onnxmill.batch.job import Job
from onnxmill.store.registry import Registry


def pin(job: Job, store: str | None, output: str) -> None:
    if job.model.in_store:
        Registry(store).pin(job.model.name, job.model.version, output)


def unpin(job: Job, store: str | None, output: str) -> None:
    if job.model.in_store:
        Registry(store).unpin(job.model.name, job.model.version, output)

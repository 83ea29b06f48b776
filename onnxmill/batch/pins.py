"""Holds a job to the version that it began with, through `models prune` and upgrades."""

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job
from onnxmill.store.registry import Registry


def pin(job: Job, store: str | None, output: str) -> None:
    if job.model.in_store:
        Registry(store).pin(job.model.name, job.model.version, output)


def unpin(job: Job, store: str | None, output: str) -> None:
    if job.model.in_store:
        Registry(store).unpin(job.model.name, job.model.version, output)


def model_for(output: str, exported: str, store: str | None) -> str:
    """`exported`, unless that only rebuilds the version of the job that is in `output` already."""
    job = JobFolder(output).job()
    if job and job.model.in_store:
        registry = Registry(store)
        begun = registry.manifest(job.model.name, job.model.version)
        if begun and registry.resolve(exported).provenance.is_rebuild_of(begun.provenance):
            return job.model.requested
    return exported

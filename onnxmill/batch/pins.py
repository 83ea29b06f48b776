"""Holds a job to the version that it began with, through `models prune` and upgrades."""

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import PinnedModel
from onnxmill.store.registry import Registry


def pin(model: PinnedModel, store: str | None, output: str) -> None:
    if model.in_store:
        Registry(store).pin(model.name, model.version, output)


def unpin(model: PinnedModel, store: str | None, output: str) -> None:
    if model.in_store:
        Registry(store).unpin(model.name, model.version, output)


def model_for(output: str, exported: str, store: str | None) -> str:
    """`exported`, unless that only rebuilds the version of the job that is in `output` already."""
    job = JobFolder(output).job()
    if job and job.model.in_store:
        registry = Registry(store)
        begun = registry.manifest(job.model.name, job.model.version)
        if begun and registry.resolve(exported).provenance.is_rebuild_of(begun.provenance):
            return job.model.requested
    return exported

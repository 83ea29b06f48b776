"""Settles a new job's kernels, without pulling its model."""

from pathlib import Path

from onnxmill.artifact import ModelSpec
from onnxmill.batch.job import PinnedModel
from onnxmill.config.job import JobParameters
from onnxmill.config.runtime import KernelPath
from onnxmill.engine.kernel_choice import with_our_kernels
from onnxmill.graph.read_back import read_back
from onnxmill.store.cache import locate


def choose_kernels(params: JobParameters, model: PinnedModel) -> KernelPath:
    if params.scheduler and params.kernels != "auto":
        return params.kernels  # Only the scheduler's workers need be able to run them.
    found = locate(model.ref, params.store)
    described = ModelSpec.read(found) if isinstance(found, Path) else found

    def check_graph() -> KernelPath:
        # A published graph is the exporter's own, but one in a folder may have been edited.
        if isinstance(found, Path) and described.provider == "cpu":
            read_back(found, ModelSpec.read(found))
        return "onnxmill"

    return with_our_kernels(params.kernels, described.exporter, check_graph) or "stock"

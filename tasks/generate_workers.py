"""Chooses where a job's shards run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from onnxmill.batch.order import Handling
from onnxmill.batch.resident import resident

if TYPE_CHECKING:
    from onnxmill.tasks.generate_dask import Cluster


@contextmanager
def open_workers(handling: Handling) -> Iterator["Cluster | None"]:
    """A Dask cluster, or None for this process, whose engine is released afterwards."""
    with ExitStack() as stack:
        if handling.scheduler is None and handling.workers == 1:
            stack.callback(resident.release)
            yield None
        else:
            from onnxmill.tasks.generate_dask import Cluster  # Dask is slow to import

            yield Cluster(handling, stack)

"""Chooses where a job's shards run."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from onnxmill.batch.job import Job
from onnxmill.batch.workers import choose_workers, resident
from onnxmill.config.job import JobParameters

if TYPE_CHECKING:
    from onnxmill.tasks.generate_dask import Cluster


class Workers:
    """A cluster, once a job has called for one, serves the later jobs too."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._cluster: Cluster | None = None

    def cluster_for(self, params: JobParameters, job: Job) -> "Cluster | None":
        """None if the job should run in this process."""
        if self._cluster is None:
            count = choose_workers(params, job)
            if params.scheduler or count > 1:
                from onnxmill.tasks.generate_dask import Cluster  # Dask is slow to import

                resident.release()
                self._cluster = Cluster(params.scheduler, count, self._open)
        return self._cluster

    def close(self) -> None:
        with self._open:
            resident.release()

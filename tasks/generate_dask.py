"""Shards on Dask workers: processes on this machine, or those of a running scheduler."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import dask
import distributed
import httpx
from prefect.settings import get_current_settings
from prefect_dask.task_runners import DaskTaskRunner

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job
from onnxmill.batch.shards import ANSWERING, ShouldStop, remaining_shards, run_shard
from onnxmill.batch.workers import MachineShare
from onnxmill.config.job import JobParameters
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.progress import Progress
from onnxmill.system.topology import own_processors
from onnxmill.tasks.common import stage

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 30
_WAIT_FOR_WORKERS_SECONDS = 600
_POLL_SECONDS = 0.25
_LISTING_SECONDS = 5
_ROUNDS_WITHOUT_PROGRESS = 3

logger = logging.getLogger(__name__)


@stage("shard", timedelta(days=7))
def answer_shard(
    params: JobParameters, start: int, stop: int, workers_by_host: dict[str, int]
) -> None:
    worker = distributed.get_worker()
    state = worker.state.tasks[worker.get_current_task()]
    share = share_of(worker, params, workers_by_host.get(worker.ip, 1))

    def unwanted() -> bool:
        """Dask cannot interrupt a task, but it marks one whose flow has stopped or died."""
        return state.state == "cancelled" or worker.status.name.startswith("clos")

    if not unwanted():
        run_shard(params, range(start, stop), share=share, stop=unwanted)


def share_of(worker: distributed.Worker, params: JobParameters, workers: int) -> MachineShare:
    """`workers` is how many its machine has."""
    # Only our own local workers are numbered, and known to have the machine to themselves.
    pinned = not (params.scheduler or params.threads or params.session_options)
    processors = own_processors(worker.name, workers) if pinned else None
    # `dask worker` sets this for the worker under its nanny, whatever the machine's size.
    set_by_dask = bool(params.scheduler and worker.nanny) and os.getenv("OMP_NUM_THREADS") == "1"
    return MachineShare(workers, worker.memory_manager.memory_limit, processors, set_by_dask)


class Cluster:
    """Connects when it is first given work, so that a finished job starts no worker."""

    def __init__(self, scheduler: str | None, local_workers: int, exit_stack: ExitStack) -> None:
        self._scheduler, self._local_workers = scheduler, local_workers
        self._exit_stack = exit_stack
        self._runner: Any = None

    def answer(self, params: JobParameters, job: Job, progress: Progress, stop: ShouldStop) -> None:
        """Dask reruns the shards of a lost worker. If it gives up, storage says what is left."""
        parts, fruitless = JobFolder(params.output).parts(job), 0
        while not stop() and remaining_shards(params, job):
            before = parts.ledger().done
            hosts = self._workers_by_host()
            futures = [
                self._runner.submit(
                    answer_shard,
                    {"params": params, "start": s.start, "stop": s.stop, "workers_by_host": hosts},
                )
                for s in remaining_shards(params, job, sum(hosts.values()))
            ]
            logger.info("%d shards on %d workers.", len(futures), sum(hosts.values()))
            try:
                self._follow(futures, params, job, progress, stop)
            except distributed.KilledWorker:
                fruitless = 0 if parts.ledger().done > before else fruitless + 1
                if fruitless == _ROUNDS_WITHOUT_PROGRESS:
                    raise OnnxmillError(
                        "Dask's workers keep dying. See their logs; they may need more memory."
                    ) from None
            except distributed.client.FutureCancelledError:
                raise OnnxmillError(
                    "The Dask scheduler was lost. Run the same command again to resume."
                ) from None
            finally:
                with suppress(Exception):  # the scheduler may be what has gone wrong
                    self._runner.client.cancel([future.wrapped_future for future in futures])

    def _follow(
        self,
        futures: list[Any],
        params: JobParameters,
        job: Job,
        progress: Progress,
        stop: ShouldStop,
    ) -> None:
        parts, next_listing = JobFolder(params.output).parts(job), 0.0
        running = list(futures)
        while running and not stop():
            for future in [future for future in running if future.wrapped_future.done()]:
                future.result()
                running.remove(future)
            if (began := time.monotonic()) >= next_listing:
                progress(ANSWERING, parts.ledger().done, job.rows)
                next_listing = began + max(_LISTING_SECONDS, 20 * (time.monotonic() - began))
                self._wait_for_a_worker()
            time.sleep(_POLL_SECONDS)

    def _workers_by_host(self) -> dict[str, int]:
        if self._runner is None:
            self._runner = self._exit_stack.enter_context(
                _connect(self._scheduler, self._local_workers)
            )
            self._wait_for_a_worker()
            _require_api(self._runner.client)
        self._wait_for_a_worker()
        if not self._scheduler:  # As configured, since one may be restarting.
            return {_LOOPBACK: self._local_workers}
        workers = self._runner.client.scheduler_info(n_workers=-1)["workers"].values()
        return dict(Counter(worker["host"] for worker in workers)) or {"": 1}

    def _wait_for_a_worker(self) -> None:
        client = self._runner.client
        try:
            if not client.nthreads():
                logger.info("Waiting for a Dask worker.")
                client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
        except (OSError, distributed.client.ClosedClientError) as error:
            raise OnnxmillError(
                f"There is no Dask worker to run on ({error}). "
                "Start one, then run the same command again to resume."
            ) from None


@contextmanager
def _connect(scheduler: str | None, local_workers: int) -> Iterator[Any]:
    client = {"timeout": _CONNECT_SECONDS}
    if scheduler:
        runner = DaskTaskRunner(address=scheduler, client_kwargs=client)
    else:
        local = {
            "n_workers": local_workers,
            "threads_per_worker": 1,
            "memory_limit": 0,  # the engine is a child process, which Dask would not count
            "host": _LOOPBACK,
            "dashboard_address": None,
            "scheduler_kwargs": {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"},
            "silence_logs": logging.CRITICAL,
        }
        runner = DaskTaskRunner(cluster_kwargs=local, client_kwargs=client)
    # By default Dask sets OMP_NUM_THREADS=1 for its workers, so each engine would run one thread.
    unpinned = {"distributed.nanny.pre-spawn-environ": {"MALLOC_TRIM_THRESHOLD_": 65536}}
    with dask.config.set(unpinned), runner:
        try:
            runner.client  # noqa: B018  It connects on first use.
        except (OSError, ValueError) as error:
            if not scheduler:
                raise
            raise BadInputError(
                f"No Dask scheduler answers at {scheduler} ({error}). "
                "Check the address, which looks like tcp://HOST:8786."
            ) from None
        yield runner


def _require_api(client: Any) -> None:
    url = get_current_settings().api.url
    faults = client.run(_api_fault, url, on_error="return") if url else {"": "it is not set"}
    for worker, fault in faults.items():
        if fault:
            raise BadInputError(
                f"The Dask worker {worker} cannot reach Prefect's API at {url} ({fault}). "
                "Set PREFECT_API_URL to an address that all workers can reach, "
                "and install onnxmill on each."
            )


def _api_fault(url: str) -> str | None:
    """Runs on a worker. Any reply will do: the tasks bring their own credentials."""
    try:
        httpx.get(f"{url}/health", timeout=120)
    except httpx.TransportError as error:
        return str(error) or type(error).__name__
    return None

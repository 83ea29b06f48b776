"""The one engine of this process, kept loaded from shard to shard and from job to job.

It lives here, and not beside the Prefect task, because Dask sends a task's own globals afresh
with every call.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from onnxmill.batch.job import PinnedModel
from onnxmill.batch.supervisor import Supervisor
from onnxmill.config.job import JobParameters
from onnxmill.errors import BadInputError
from onnxmill.store.cache import open_model
from onnxmill.system.resources import available_memory, parse_size
from onnxmill.system.topology import physical_cores

# The rest is for Python, tokenizers and the activations of a step.
USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class Share:
    """A worker's part of its machine."""

    workers: int = 1  # on the machine
    memory_limit: int | None = None
    processors: frozenset[int] | None = None  # to pin its engine to
    ignores_omp_threads: bool = False  # where OMP_NUM_THREADS is not the user's choice

    def threads(self) -> int | None:
        divides = self.workers > 1 or self.ignores_omp_threads
        return max(1, physical_cores() // self.workers) if divides else None

    def memory(self) -> int | None:
        if self.workers == 1 and not self.memory_limit:
            return None  # alone, so the engine's own choice is right
        share = available_memory() // self.workers
        return int(USABLE_MEMORY * min(share, self.memory_limit or share))


class _Resident:
    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._open = ExitStack()
        self._loaded: tuple[object, Supervisor] | None = None

    @contextmanager
    def engine(
        self, model: PinnedModel, params: JobParameters, share: Share
    ) -> Iterator[Supervisor]:
        """Threads take turns: one engine already uses all the cores that the process has."""
        wanted = (
            model.ref,
            model.version,
            params.threads,
            params.memory,
            params.session_options,
            share,
        )
        with self._turn:
            if self._loaded is None or self._loaded[0] != wanted:
                self.release()
                self._loaded = wanted, self._load(model, params, share)
            yield self._loaded[1]

    def release(self) -> None:
        with self._turn:
            self._loaded = None
            self._open.close()

    def _load(self, model: PinnedModel, params: JobParameters, share: Share) -> Supervisor:
        local = self._open.enter_context(open_model(model.ref, params.store))
        if local.version != model.version:
            raise BadInputError(
                f"{model.ref} no longer holds {model.label}, which this job began with. "
                "Put it back, or pass --overwrite to start again."
            )
        memory = parse_size(params.memory) if params.memory else share.memory()
        options = params.session_options
        threads = params.threads or (None if options and options.sets_threads else share.threads())
        supervisor = Supervisor(local.folder, threads, memory, options, share.processors)
        return self._open.enter_context(closing(supervisor))


resident = _Resident()

"""How many worker processes a job gets on this machine, when the user has not said."""

import os
import sys
from pathlib import Path

from onnxmill.artifact import ModelSpec
from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job
from onnxmill.batch.resident import USABLE_MEMORY
from onnxmill.config.job import JobParameters
from onnxmill.engine.limits import THREADS_PER_BATCH, token_bytes
from onnxmill.store.cache import open_model
from onnxmill.system.resources import available_memory
from onnxmill.system.topology import allowed_cores, physical_cores

# With fewer, its shards would not keep a batch full.
_ROWS_PER_WORKER = 1000
# For a call's working arrays.
_SPARE_BYTES = 2 * 10**9


def choose_workers(params: JobParameters, job: Job) -> int:
    if params.workers is not None:
        return params.workers
    most = physical_cores() // THREADS_PER_BATCH
    if most <= 1 or params.scheduler or _sized_by_hand(params) or _called_from_a_script():
        return 1
    if (most := min(most, _rows_left(params, job) // _ROWS_PER_WORKER)) <= 1:
        return 1
    with open_model(job.model.ref, params.store) as model:
        most = min(most, int(USABLE_MEMORY * available_memory()) // _worker_bytes(model.folder))
    # The same number on each node keeps every worker's memory beside its cores.
    nodes = len({core.node for core in allowed_cores()}) or 1
    return max(most - most % nodes or most, 1)


def _rows_left(params: JobParameters, job: Job) -> int:
    folder = JobFolder(params.output)
    return 0 if folder.completion(job) else job.rows - folder.parts(job).ledger().done


def _worker_bytes(model: Path) -> int:
    """With a cache for the whole context, so that no row fails which one process would answer."""
    spec, weights = ModelSpec.read(model), sum(file.stat().st_size for file in model.iterdir())
    return weights + max(weights, spec.context_length * token_bytes(spec)) + _SPARE_BYTES


def _sized_by_hand(params: JobParameters) -> bool:
    """These are for each worker, so more workers would multiply what the user has allowed."""
    options = params.session_options
    stated = params.threads or params.memory or os.environ.get("OMP_NUM_THREADS")
    return bool(stated or (options and options.sets_threads))


def _called_from_a_script() -> bool:
    """Dask's processes import the main module, so a script without a guard would run again."""
    main = sys.modules["__main__"]
    name = main.__spec__.name if main.__spec__ else Path(getattr(main, "__file__", "")).name
    return name.partition(".")[0] not in ("onnxmill", "prefect", "")

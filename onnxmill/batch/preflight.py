"""The mistakes in a job that should not have to wait for a server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onnxmill.batch.plan import look_up
from onnxmill.batch.sharing import require_shared
from onnxmill.config.job import JobParameters
from onnxmill.errors import PassingFaultError
from onnxmill.prompts.rows import read_rows
from onnxmill.system.paths import default_store

# Parquet is fetched whole for its first row, so a larger file is left to the job itself.
_MOST_BYTES_TRIED = 32 * 2**20


def check_job(params: JobParameters) -> None:
    store = params.store or default_store()
    require_shared(params, input=params.input, output=params.output, store=store)
    with suppress(PassingFaultError), _unlogged():  # The flow waits out faults, and warns.
        (first, *_), begun, _model = look_up(params)
        entry = first.storage.stat(first.name)
        if (params.overwrite or not begun) and entry and entry.size <= _MOST_BYTES_TRIED:
            list(read_rows([first], params.settings, limit=1))


@contextmanager
def _unlogged() -> Iterator[None]:
    logger = logging.getLogger("onnxmill.prompts")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)

"""The mistakes in a job that should not have to wait for a server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onnxmill.batch.order import Order
from onnxmill.batch.plan import look_up
from onnxmill.batch.rows import read_rows
from onnxmill.batch.sharing import require_shared
from onnxmill.errors import PassingFaultError
from onnxmill.paths import default_store

# Parquet is fetched whole for its first row, so a larger file is left to the job itself.
_MOST_BYTES_TRIED = 32 * 2**20


def check_job(order: Order) -> None:
    store = order.store or default_store()
    require_shared(order, input=order.input, output=order.output, store=store)
    with suppress(PassingFaultError), _unlogged():  # The flow waits out faults, and warns.
        (first, *_), begun, _model = look_up(order)
        entry = first.storage.stat(first.name)
        if (order.overwrite or not begun) and entry and entry.size <= _MOST_BYTES_TRIED:
            list(read_rows([first], order.settings, limit=1))


@contextmanager
def _unlogged() -> Iterator[None]:
    logger = logging.getLogger("onnxmill.batch")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)

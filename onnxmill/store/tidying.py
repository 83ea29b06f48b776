"""Clearing up is never a reason for the work itself to fail."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from onnxmill.errors import OnnxmillError

logger = logging.getLogger(__name__)


@contextmanager
def tidying(what_stays: str) -> Iterator[None]:
    """Turn a failure of the store or the disk into a warning that says what is left behind."""
    try:
        yield
    except (OnnxmillError, OSError) as error:
        logger.warning("%s %s", what_stays, error)

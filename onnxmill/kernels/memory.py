"""Memory for weights and caches."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray


def zeroed_bytes(count: int) -> NDArray[np.uint8]:
    """Aligned, and resident only where they have been written."""
    memory = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    # Huge pages spare a walk of the page tables every 4 kB. Not every system has them.
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)

"""Memory for weights and caches. It is aligned, and resident only where it has been written."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_MOVED_AT_ONCE = 2 << 20  # bytes: a huge page


def zeroed_bytes(count: int) -> NDArray[np.uint8]:
    return np.frombuffer(_map(count), np.uint8)


class GrowingCache:
    """Mapping a whole budget at once would fail under `ulimit -v`, and make `fork` fail."""

    def __init__(self, page_bytes: int) -> None:
        self.pages = np.empty((0, page_bytes), np.uint8)
        self._memory: mmap.mmap | None = None

    def grow(self, count: int) -> None:
        """To `count` pages. The old ones move in pieces, so that they are never held twice."""
        memory = _map(count * self.pages.shape[1])
        if old := self._memory:
            for start in range(0, len(old), _MOVED_AT_ONCE):
                memory.write(old[start : start + _MOVED_AT_ONCE])
                old.madvise(mmap.MADV_DONTNEED, start, _MOVED_AT_ONCE)
        self._memory, self.pages = memory, np.frombuffer(memory, np.uint8).reshape(count, -1)


def _map(count: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"Cannot map {count:,} bytes: {error.strerror}.") from None
    # Huge pages spare a walk of the page tables every 4 kB. Not every system has them.
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory

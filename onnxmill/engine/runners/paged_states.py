"""The paged runner, with a slot for each row's state."""

from collections.abc import Sequence
from itertools import count
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.row import Row
from onnxmill.engine.runners.interface import Chunk, Logits
from onnxmill.engine.runners.paged import PagedGraph, PagedRunner
from onnxmill.engine.runners.snapshots import State
from onnxmill.kernels.memory import GrowingCache
from onnxmill.kernels.pages import PAGE_TOKENS


class PagedStateGraph(PagedGraph, Protocol):
    @property
    def state_floats(self) -> int:
        """Of one row."""

    def run(
        self,
        cache: NDArray[np.uint8],
        chunks: Sequence[Chunk],
        tables: Sequence[Sequence[int]],
        states: NDArray[np.float32] | None = None,
        slots: Sequence[int] = (),
    ) -> Logits:
        """Also carries on each chunk's slot of `states`, [slots, state_floats], from zeros if the
        chunk has no past. It may clear the rest of a chunk's last page."""


class PagedStateRunner(PagedRunner):
    """On its way from a snapshot, a row writes pages that are filled already, and that others hold
    or write too. They all write the same bits."""

    _graph: PagedStateGraph

    def __init__(self, graph: PagedStateGraph, limits: BatchLimits) -> None:
        super().__init__(graph, limits)

    def state(self, row: Row) -> State:
        return [self._states.pages[self._slots[row]].view(np.float32)]

    def admit(self, row: Row, waiting: Sequence[Row], urgent: bool) -> bool:
        if not super().admit(row, waiting, urgent):
            return False
        taken = set(self._slots.values())
        slot = self._slots[row] = next(slot for slot in count() if slot not in taken)
        if slot == len(self._states.pages):  # With room to spare, so that they seldom move.
            self._states.grow(min(2 * slot + 1, self._limits.max_slots))
        return True

    def chunk_length(self, row: Row, most: int) -> int:
        """A chunk must not end within what is filled of a page, since that would clear the rest."""
        index, within = divmod(row.cached + most, PAGE_TOKENS)
        pages = self._seats[row].pages
        if not within or index >= len(pages) or within >= pages[index].filled:
            return most
        return most - within if most > within else most - within + pages[index].filled

    def release(self, row: Row) -> None:
        super().release(row)
        del self._slots[row]

    def _run(self, chunks: Sequence[Chunk], tables: Sequence[Sequence[int]]) -> Logits:
        states, slots = self._states.pages.view(np.float32), [self._slots[c.row] for c in chunks]
        return self._graph.run(self._cache.pages, chunks, tables, states, slots)

    def _start_empty(self) -> None:
        super()._start_empty()
        self._states = GrowingCache(4 * self._graph.state_floats)
        self._slots: dict[Row, int] = {}

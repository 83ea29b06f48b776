"""The runner for models that have layers with a state. It wraps one that holds the cache.

A state follows exactly the tokens that its row has cached, and cannot be cut back. So a row shares
a prefix only up to a snapshot, and computes the rest again, even where keys and values are there.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.row import Row, shared_length
from onnxmill.engine.runners.interface import Chunk, Runner, Scores
from onnxmill.engine.runners.snapshots import Snapshots, State, copy_state
from onnxmill.engine.runners.stops import Stops


class StateHolder(Runner, Protocol):
    """Its calls carry each row's state on, from zeros at the row's start. Its forks and shared
    prefixes leave the states alone."""

    def state(self, row: Row) -> State:
        """The row's own memory, until the next `admit` or `forward`."""


class StatefulRunner:
    def __init__(self, inner: StateHolder, limits: BatchLimits) -> None:
        self._inner = inner
        self._limits = limits
        self.capabilities = inner.capabilities._replace(has_states=True)
        self._start_empty()

    @property
    def rows(self) -> Collection[Row]:
        return self._inner.rows

    def forward(self, chunks: Sequence[Chunk]) -> list[Scores]:
        scores = self._inner.forward(chunks)
        ends = {c.row: c.past + len(c.tokens) for c in chunks if c.row in self._stops}
        wanted = {row for row, end in ends.items() if self._stops.wants_snapshot(row, end)}
        for row, end in ends.items():
            if row in wanted:
                self._snapshots.save(row, end, self._inner.state(row))
            self._stops.advance(row, end, saved=row in wanted)
            if end == len(row.tokens):
                self._stops.remove(row)
        return scores

    def group(self, row: Row) -> int:
        return self._inner.group(row)

    def admit(self, row: Row, waiting: Sequence[Row], urgent: bool) -> bool:
        if not self._inner.admit(row, waiting, urgent):
            return False
        # Prompts that start alike wait one after another.
        if following := next((other for other in waiting if other is not row), None):
            shareable = following.tokens[: self._shareable(following)]
            self._next_shares[row] = shared_length(row.tokens, shareable)
        return True

    def can_pack(self, row: Row, other: Row) -> bool:
        return self._inner.can_pack(row, other)

    def share_prefix(self, row: Row, most: int) -> int:
        known = self._inner.share_prefix(row, most)
        if not self._limits.snapshots:
            return row.cached
        if row not in self._stops:
            self._stops.add(row, most, self._next_shares.pop(row, 0))
        self._stops.note_cached(row, known)
        if self._stops.waits(row):  # for a better snapshot than there is now
            return row.cached
        length = self._snapshots.restore(row, known, self._inner.state(row))
        if length > row.cached:
            self._stops.advance(row, length, saved=True)
        return length

    def chunk_length(self, row: Row, most: int) -> int:
        length = self._stops.chunk_length(row, most) if row in self._stops else most
        return length and self._inner.chunk_length(row, length)

    def fork(self, source: Row, target: Row, length: int) -> None:
        assert length == source.cached, "a state cannot be cut back"
        self._inner.fork(source, target, length)
        if source is not target:
            copy_state(self._inner.state(source), self._inner.state(target))

    def release(self, row: Row) -> None:
        self._stops.remove(row)
        self._next_shares.pop(row, None)
        self._inner.release(row)

    def close(self) -> None:
        self._start_empty()
        self._inner.close()

    def _start_empty(self) -> None:
        self._snapshots = Snapshots(self._limits.snapshots, self.capabilities.regime)
        self._stops = Stops(self.capabilities.least_chunk)
        # By row that has not begun: how many of its tokens the next one could take over.
        self._next_shares: dict[Row, int] = {}

    def _shareable(self, row: Row) -> int:
        return max(min(row.first_scored, len(row.tokens) - self.capabilities.least_chunk), 0)

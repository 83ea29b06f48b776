"""Continuous batching: which call the runner makes next. Logits only pass through.

A one-token call rounds differently from a many-token call. So that a row's answer does not depend
on its neighbours, prompt tokens always go in chunks of at least two, also behind a shared prefix,
and generated tokens always go one at a time.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnxmill.engine.limits import MIN_CHUNK, Limits
from onnxmill.engine.ordering import in_starting_order
from onnxmill.engine.pools import Pools
from onnxmill.engine.row import Row
from onnxmill.engine.runner import Logits, Runner


class Scores(NamedTuple):
    """`logits[i]` predicts what follows `positions[i]` in `rows[i]`. Valid until the next step."""

    rows: Sequence[Row]
    positions: Sequence[int]
    logits: Logits


class Scheduler:
    def __init__(self, runner: Runner, limits: Limits) -> None:
        self._runner = runner
        self.limits = limits
        self._pools = Pools(runner, limits)
        self._prefilling: Row | None = None
        self.waiting: deque[Row] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._pools.slots)

    def add(self, rows: Iterable[Row]) -> None:
        """Queue rows behind all earlier ones."""
        self.waiting += in_starting_order(rows)

    def remove(self, row: Row) -> None:
        """Finish or cancel a row, wherever it is."""
        if row is self._prefilling:
            self._prefilling = None
        if row in self._pools.slots:
            self._pools.vacate(row)
        else:
            self.waiting.remove(row)

    def fork(self, source: Row, target: Row, length: int) -> None:
        """Replace the target's cache with the first `length` tokens of the source's, which may be
        its own. Both rows are past their prefill. The caller sets `target.tokens` to match."""
        self._pools.fork(source, target, length)
        target.cached = length
        # Cut back to before LongRoPE's switch, the row must pass it again.
        target.long_rope = source.long_rope and length > (self.limits.rope_switch or 0)

    def close(self) -> None:
        self.waiting.clear()
        for row in list(self._pools.slots):
            self.remove(row)
        self._pools.release_idle()

    def step(self) -> list[Scores]:
        """Prefill one chunk if any row needs that and has room; otherwise decode all rows."""
        if self._prefilling is None and (row := self._outgrown() or self._admit()):
            self._start_prefill(row)
        if self._prefilling is not None:
            return [self._prefill_chunk(self._prefilling)]
        return [self._decode(pool, rows) for pool, rows in self._pools.packed()]

    def _needs_long_rope(self, row: Row) -> bool:
        return self.limits.rope_switch is not None and len(row.tokens) > self.limits.rope_switch

    def _outgrown(self) -> Row | None:
        """A row that has just passed LongRoPE's switch, which makes its whole cache stale."""
        if self.limits.rope_switch is not None:
            for row in self._pools.slots:
                if self._needs_long_rope(row) and not row.long_rope:
                    row.first_scored = len(row.tokens) - 1
                    return row
        return None

    def _admit(self) -> Row | None:
        if self.waiting and self._pools.place(self.waiting[0], self.waiting):
            return self.waiting.popleft()
        return None

    def _start_prefill(self, row: Row) -> None:
        row.long_rope = self._needs_long_rope(row)
        most = min(row.first_scored, len(row.tokens) - MIN_CHUNK)
        row.cached = self._pools.borrow_prefix(row, most) if self.limits.share_prefixes else 0
        self._prefilling = row

    def _prefill_chunk(self, row: Row) -> Scores:
        start, end = row.cached, row.cached + self.limits.chunk_size
        if len(row.tokens) - end < MIN_CHUNK:
            end, self._prefilling = len(row.tokens), None
        positions = range(max(start, row.first_scored), end)
        logits = self._runner.prefill(
            self._pools.slots[row], row.tokens[start:end], start, len(positions), row.long_rope
        )
        row.cached = end
        # A prompt of one token was not computed as the start of a longer one would be.
        self._pools.offer_prefix(row, end if end >= MIN_CHUNK else 0)
        return Scores([row] * len(positions), positions, logits)

    def _decode(self, pool: int, rows: list[Row]) -> Scores:
        positions = [row.cached for row in rows]
        logits = self._runner.decode(
            pool, [row.tokens[-1] for row in rows], positions, [row.long_rope for row in rows]
        )
        for row in rows:
            row.cached += 1
        return Scores(rows, positions, logits)

"""Continuous batching: which call the runner makes next. Logits only pass through.

A one-token call rounds differently from a many-token call. So that a row's answer does not depend
on its neighbours, prompt tokens always go in chunks of at least two, also behind a shared prefix,
and generated tokens always go one at a time.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnxmill.engine.fair_share import FairShare
from onnxmill.engine.limits import MIN_CHUNK, BatchLimits
from onnxmill.engine.ordering import in_starting_order
from onnxmill.engine.row import Row
from onnxmill.engine.runners.interface import Chunk, Logits, Runner
from onnxmill.engine.runners.pools import Pools

_WORTH_WAITING = 16  # shared tokens
# Every call reads all the weights, so a full batch lets a few slots idle, to refill them together.
_ROWS_PER_IDLE_SLOT = 24
_MOST_IDLE_STEPS = 8


class Scores(NamedTuple):
    """`logits[i]` predicts what follows `positions[i]` in `rows[i]`. Valid until the next step."""

    rows: Sequence[Row]
    positions: Sequence[int]
    logits: Logits


class Scheduler:
    def __init__(self, runner: Runner, limits: BatchLimits) -> None:
        self._runner = runner
        self.limits = limits
        self._pools = Pools(runner, limits)
        self._shares = FairShare(limits)
        self._prefilling: Row | None = None
        # For `_patience` more steps, no row is admitted while more than `_refill_at` run.
        self._refill_at = self._patience = 0
        self.waiting: deque[Row] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._pools.slots or self._shares)

    def add(self, rows: Iterable[Row]) -> None:
        """Queue rows behind all earlier ones."""
        self.waiting += in_starting_order(rows)

    def share(self, rows: Iterable[Row]) -> None:
        """Queue one request's rows, to take turns with other requests and leave them room."""
        self._shares.add(in_starting_order(rows))

    def remove(self, row: Row) -> None:
        """Finish or cancel a row, wherever it is."""
        if row is self._prefilling:
            self._prefilling = None
        held_back = self._shares.remove(row, seated=row in self._pools.slots)
        if row in self._pools.slots:
            self._pools.vacate(row)
        elif not held_back:
            self.waiting.remove(row)

    def fork(self, source: Row, target: Row, length: int) -> None:
        """Replace the target's cache with the first `length` tokens of the source's, which may be
        its own. Both rows are past their prefill. The caller sets `target.tokens` to match."""
        self._pools.fork(source, target, length)
        target.cached = length
        # Cut back to before LongRoPE's switch, the row must pass it again.
        target.long_rope = source.long_rope and length > (self.limits.rope_switch or 0)

    def close(self) -> None:
        for row in self._shares.rows():
            self.remove(row)
        self.waiting.clear()
        for row in list(self._pools.slots):
            self.remove(row)
        self._pools.release_idle()

    def step(self) -> list[Scores]:
        """Prefill a chunk's worth if any row needs that and has room; otherwise decode all rows."""
        self.waiting += self._shares.release()
        if ends := self._fill_call():
            self._shares.count_prefill(ends)
            return [self._prefill(ends)]
        self._shares.count_round()
        return [self._decode(pool, rows) for pool, rows in self._pools.packed()]

    def _fill_call(self) -> dict[Row, int]:
        """The rows to prefill next, and where each one's chunk ends."""
        ends: dict[Row, int] = {}
        room = self.limits.chunk_size
        while room >= MIN_CHUNK and (row := self._prefilling or self._start_prefill()):
            self._borrow_prefix(row)
            if not all(self._can_join(row, other) for other in ends):
                break
            if len(row.tokens) - (row.cached + room) >= MIN_CHUNK:
                return ends | {row: row.cached + room}
            ends[row], self._prefilling = len(row.tokens), None
            room = room - (len(row.tokens) - row.cached) if self.limits.packs else 0
        return ends

    def _can_join(self, row: Row, other: Row) -> bool:
        """A row waits for the next call if it could then borrow more of its start."""
        if self._pools.slots[row].pool != self._pools.slots[other].pool:
            return False
        reach = row.cached + _WORTH_WAITING
        return reach > self._borrowable(row) or row.tokens[:reach] != other.tokens[:reach]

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
        running = len(self._pools.slots)
        self._patience -= 1
        holding = running > self._refill_at and len(self.waiting) > 1 and self._patience >= 0
        if holding or not self.waiting:
            return None
        row = self._shares.choose(self.waiting) if self._shares else self.waiting[0]
        if row is None:
            return None
        if self._pools.place(row, self.waiting) or (
            self._shares.is_crowded_out(row) and self._pools.squeeze_in(row)
        ):
            self._patience = 0
            self._shares.count_seat(row)
            self.waiting.remove(row)
            return row
        if self.limits.packs:
            self._refill_at = running - running // _ROWS_PER_IDLE_SLOT
            self._patience = _MOST_IDLE_STEPS
        return None

    def _start_prefill(self) -> Row | None:
        row = self._prefilling = self._outgrown() or self._admit()
        if row:
            row.long_rope, row.cached = self._needs_long_rope(row), 0
        return row

    def _borrowable(self, row: Row) -> int:
        most = min(row.first_scored, len(row.tokens) - MIN_CHUNK)
        return most if self.limits.share_prefixes else 0

    def _borrow_prefix(self, row: Row) -> None:
        if row.cached < (most := self._borrowable(row)):
            row.cached = self._pools.borrow_prefix(row, most)
        self._pools.offer_prefix(row, row.cached)

    def _prefill(self, ends: dict[Row, int]) -> Scores:
        chunks, rows, positions = [], list[Row](), list[int]()
        for row, end in ends.items():
            scored = range(max(row.cached, row.first_scored), end)
            tokens, slot = row.tokens[row.cached : end], self._pools.slots[row]
            chunks.append(Chunk(slot, tokens, row.cached, len(scored), row.long_rope))
            rows += [row] * len(scored)
            positions += scored
        logits = self._runner.prefill(chunks)
        for row, end in ends.items():
            row.cached = end
            # A prompt of one token was not computed as the start of a longer one would be.
            self._pools.offer_prefix(row, end if end >= MIN_CHUNK else 0)
        return Scores(rows, positions, logits)

    def _decode(self, pool: int, rows: list[Row]) -> Scores:
        positions = [row.cached for row in rows]
        logits = self._runner.decode(
            pool, [row.tokens[-1] for row in rows], positions, [row.long_rope for row in rows]
        )
        for row in rows:
            row.cached += 1
        return Scores(rows, positions, logits)

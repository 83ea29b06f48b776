"""Which cache slot each row has, within a budget, and what the slots hold that can be reused.

One decode call serves one pool and reads all the weights, so rows share a pool where they can.
But a pool's slots are all as long as its longest row, so rows of very different sizes do not.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.row import Row, shared_length
from onnxmill.engine.runners.interface import Runner, Slot

_SPREAD = 4  # A slot is at most this many times as long as its row needs...
_SHORT = 256  # ...except that rows below this size all count as this size.
_ROUNDING = 64  # Spare capacity, so that a slightly longer row needs no new pool.
_FEWEST_SLOTS = 32  # Up to this many always pay.
_SPARE_SLOTS = 4
_FRESH_MEMORY_COST = 3  # Touching a page for the first time costs about this many reads of it.


def size_class(size: int) -> int:
    """Rows of one class can always share a pool."""
    return 0 if size <= _SHORT * _SPREAD else 1 + size_class(-(-size // _SPREAD))


def _suits(size: int, capacity: int) -> bool:
    return size <= capacity <= _SPREAD * slot_capacity(max(size, _SHORT))


def slot_capacity(size: int) -> int:
    return -(-size // _ROUNDING) * _ROUNDING


class _Prefix(NamedTuple):
    """Tokens that a slot holds from prefill. They outlast their row, until overwritten."""

    tokens: Sequence[int] = ()
    long_rope: bool = False


@dataclass
class _Pool:
    slots: int
    capacity: int
    rows: dict[int, Row] = field(default_factory=dict)
    prefixes: dict[int, _Prefix] = field(default_factory=dict)

    def first_free(self) -> int:
        return next(index for index in range(self.slots) if index not in self.rows)


class Pools:
    """The budget counts cache positions over all pools. No row may be larger than it."""

    def __init__(self, runner: Runner, limits: BatchLimits) -> None:
        self._runner = runner
        self._max_slots = limits.max_slots
        self._budget = limits.cache_tokens
        self._weight_tokens = limits.weight_tokens
        self._pools: dict[int, _Pool] = {}
        self.slots: dict[Row, Slot] = {}

    def place(self, row: Row, waiting: Sequence[Row]) -> bool:
        """Give `row` a slot if there is room now. A new pool is sized for `waiting`, which
        includes `row`."""
        if len(self.slots) >= self._max_slots:
            return False
        roomy = [
            number
            for number, pool in self._pools.items()
            if len(pool.rows) < pool.slots and _suits(row.size, pool.capacity)
        ]
        # Filling the widest lets the others drain.
        number = (
            max(roomy, key=lambda n: self._pools[n].slots) if roomy else self._open(row, waiting)
        )
        if number is not None:
            self._seat(row, Slot(number, self._pools[number].first_free()))
        return number is not None

    def squeeze_in(self, row: Row) -> bool:
        """For a row that should not wait: any slot that is long enough, or a small pool's."""
        if len(self.slots) >= self._max_slots:
            return False
        for number, pool in self._pools.items():
            if len(pool.rows) < pool.slots and row.size <= pool.capacity:
                self._seat(row, Slot(number, pool.first_free()))
                return True
        capacity = slot_capacity(row.size)
        if slots := min(_SPARE_SLOTS, self._free_tokens() // capacity):
            number = self._runner.open_pool(slots, capacity)
            self._pools[number] = _Pool(slots, capacity)
            self._seat(row, Slot(number, 0))
        return bool(slots)

    def vacate(self, row: Row) -> None:
        slot = self.slots.pop(row)
        del self._pools[slot.pool].rows[slot.row]

    def packed(self) -> Iterator[tuple[int, list[Row]]]:
        """Each pool in use with its rows, after moving them into its first slots."""
        for number, pool in self._pools.items():
            count = len(pool.rows)
            for index in [index for index in pool.rows if index >= count]:
                self._move(pool.rows[index], number)
            if count:
                yield number, [pool.rows[index] for index in range(count)]

    def offer_prefix(self, row: Row, length: int) -> None:
        """Record that the first `length` tokens in the row's slot may be reused, and no more."""
        slot = self.slots[row]
        self._pools[slot.pool].prefixes[slot.row] = _Prefix(row.tokens[:length], row.long_rope)

    def borrow_prefix(self, row: Row, most: int) -> int:
        """Bring the longest cached start of the row's tokens into its slot. Returns its length."""
        source = target = self.slots[row]
        own = self._pools[target.pool].prefixes.get(target.row, _Prefix())
        longest = _longer_match(own, row, 0, most)
        for number, pool in self._pools.items():
            for index, prefix in pool.prefixes.items():
                if length := _longer_match(prefix, row, longest, most):
                    source, longest = Slot(number, index), length
        if source != target:
            self._runner.copy_prefix(source, target, longest)
        return longest

    def fork(self, source: Row, target: Row, length: int) -> None:
        """Put the first `length` cached tokens of one row in the slot of another, or keep them."""
        old, new = self.slots[source], self.slots[target]
        if old != new:
            self._runner.copy_prefix(old, new, length)
        tokens, long_rope = self._pools[old.pool].prefixes[old.row]
        self._pools[new.pool].prefixes[new.row] = _Prefix(tokens[:length], long_rope)

    def release_idle(self) -> None:
        for number in [number for number, pool in self._pools.items() if not pool.rows]:
            del self._pools[number]
            self._runner.release_pool(number)

    def _open(self, row: Row, waiting: Sequence[Row]) -> int | None:
        """Open a pool for `row` and the rows like it, and merge into it the pools that suit it."""
        self.release_idle()
        sizes = [other.size for other in chain(self.slots, waiting)]
        capacities = (min(slot_capacity(size), self._budget) for size in sizes)
        capacity = max(candidate for candidate in capacities if _suits(row.size, candidate))
        movers = [
            mover
            for pool in self._pools.values()
            if all(_suits(other.size, capacity) for other in pool.rows.values())
            for mover in pool.rows.values()
        ]
        # Doubling keeps a trickle of requests from moving every row each time.
        alike = [other for other in chain(self.slots, waiting) if _suits(other.size, capacity)]
        demand = max(len(alike), 2 * len(movers))
        paying = self._paying_slots(alike)
        if 2 * len(movers) > paying:
            return None
        wanted = int(min(demand, paying, self._max_slots, self._budget // capacity))
        slots = min(wanted, self._free_tokens() // capacity)
        if slots <= len(movers) or 2 * slots < wanted:
            return None  # A narrow pool would outlive the shortage, so wait for memory.

        number = self._runner.open_pool(slots, capacity)
        self._pools[number] = _Pool(slots, capacity)
        for mover in movers:
            self._move(mover, number)
        if movers:
            self.release_idle()
        return number

    def _free_tokens(self) -> int:
        return self._budget - sum(pool.slots * pool.capacity for pool in self._pools.values())

    def _paying_slots(self, rows: list[Row]) -> float:
        """More slots mean fewer decoding calls, each of which reads the weights, but more memory
        to touch. The sum is least here, which is few slots for long prompts with short answers.
        """
        generated = sum(max(row.max_tokens, 1) for row in rows)
        slot_cost = _FRESH_MEMORY_COST * sum(row.size for row in rows) / len(rows)
        slots = math.sqrt(generated * self._weight_tokens / slot_cost)
        if len(rows) > slots > _FEWEST_SLOTS:
            # Rows that end together go in waves, and even ones take no more calls.
            slots = math.ceil(len(rows) / math.ceil(len(rows) / slots))
        return max(slots, _FEWEST_SLOTS)

    def _seat(self, row: Row, slot: Slot) -> None:
        self.slots[row] = slot
        self._pools[slot.pool].rows[slot.row] = row

    def _move(self, row: Row, number: int) -> None:
        source, target = self.slots[row], Slot(number, self._pools[number].first_free())
        self._runner.copy_prefix(source, target, row.cached)
        self._pools[number].prefixes[target.row] = self._pools[source.pool].prefixes[source.row]
        self.vacate(row)
        self._seat(row, target)


def _longer_match(prefix: _Prefix, row: Row, to_beat: int, most: int) -> int:
    """How many tokens the two start with, up to `most`; or 0 if not more than `to_beat`."""
    most = min(most, len(prefix.tokens))
    if most <= to_beat or prefix.long_rope != row.long_rope:
        return 0
    if prefix.tokens[to_beat] != row.tokens[to_beat]:  # Rules out nearly every slot at once.
        return 0
    length = min(shared_length(prefix.tokens, row.tokens), most)
    return length if length > to_beat else 0

"""Copies of rows' states, each found again by the tokens that led to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxmill.engine.row import Row
from onnxmill.engine.runners.interface import Regime

State: TypeAlias = Sequence[NDArray[np.float32]]  # all that one row has, in any number of parts

_MOST_USES = 32  # that count, so that a snapshot which was once popular does leave


def copy_state(source: State, target: State) -> None:
    for old, new in zip(source, target, strict=True):
        new[...] = old


@dataclass(eq=False)
class _Snapshot:
    tokens: list[int]
    regime: Regime
    state: State
    worth: int
    uses: int = 1

    def starts(self, row: Row, regime: Regime) -> bool:
        return self.regime == regime and self.tokens == row.tokens[: len(self.tokens)]


class Snapshots:
    """The one of least worth makes room: that is its uses, added to the worth of the last to leave.
    So a system prompt outlasts the many prompts that are seen once, but not for ever."""

    def __init__(self, capacity: int, regime: Callable[[Row], Regime]) -> None:
        self._capacity, self._regime = capacity, regime
        self._kept: list[_Snapshot] = []  # the oldest first
        self._floor = 0

    def save(self, row: Row, length: int, state: State) -> None:
        """Keep the state that follows the row's first `length` tokens."""
        if self._longest(row, length, length):
            return
        if len(self._kept) < self._capacity:
            room: State = [np.empty_like(part) for part in state]
        else:
            self._kept.remove(leaving := min(self._kept, key=lambda snapshot: snapshot.worth))
            room, self._floor = leaving.state, leaving.worth
        copy_state(state, room)
        self._kept.append(_Snapshot(row.tokens[:length], self._regime(row), room, self._floor + 1))

    def restore(self, row: Row, most: int, state: State) -> int:
        """Move the row's state on as far as a snapshot can, to at most `most` tokens. Returns the
        length that it then follows."""
        snapshot = self._longest(row, row.cached + 1, most)
        if snapshot is None:
            return row.cached
        snapshot.uses = min(snapshot.uses + 1, _MOST_USES)
        snapshot.worth = self._floor + snapshot.uses
        copy_state(snapshot.state, state)
        return len(snapshot.tokens)

    def _longest(self, row: Row, least: int, most: int) -> _Snapshot | None:
        regime = self._regime(row)
        fitting = (
            s for s in self._kept if least <= len(s.tokens) <= most and s.starts(row, regime)
        )
        return max(fitting, key=lambda snapshot: len(snapshot.tokens), default=None)

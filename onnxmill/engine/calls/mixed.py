"""Calls for a runner that takes prompts and answers together.

Every answer goes on in every call. The prompts in progress share the room that is left: the one
nearest its end goes first, but a part is set aside for the oldest of each request in turn, so that
none starves.
"""

import math
from collections import deque

from onnxmill.engine.calls.drafts import Drafts
from onnxmill.engine.fair_share import FairShare
from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.row import Row
from onnxmill.engine.runners.interface import Chunk, Runner

_SET_ASIDE = 0.25


class MixedCalls:
    def __init__(
        self, runner: Runner, limits: BatchLimits, waiting: deque[Row], shares: FairShare
    ) -> None:
        self._runner = runner
        self._limits = limits
        self._waiting = waiting
        self._shares = shares
        self._drafts = Drafts(limits)
        can = runner.capabilities  # A wrong guess could not be taken back out of a state.
        self._speculates = limits.speculates and can.same_bits and not can.has_states
        self._prefilling: dict[Row, None] = {}  # the oldest first
        self._favoured: Row | None = None  # It has the part that is set aside.
        self._refused: Row | None = None  # It will not fit until a row comes or goes.

    def plan(self) -> list[Chunk]:
        if self._limits.rope_switch is not None:
            for row in filter(self._limits.has_passed_switch, self._runner.rows):
                row.first_scored = len(row.tokens) - 1
                self.restart(row)
        self._admit()
        running = (row for row in self._runner.rows if not row.paused)
        answering = [row for row in running if row not in self._prefilling]
        prompts = self._prompt_chunks(self._limits.prompt_room(len(answering)))
        if self._speculates:
            self._drafts.write(answering, len(answering) + sum(len(c.tokens) for c in prompts))
        return prompts + [Chunk.of_answer(row) for row in answering]

    def restart(self, row: Row) -> None:
        row.long_rope, row.cached = self._limits.needs_long_rope(len(row.tokens)), 0
        self._prefilling[row] = None

    def forget(self, row: Row) -> None:
        self._prefilling.pop(row, None)
        self._drafts.forget(row)
        self._refused = None

    def _admit(self) -> None:
        while self._waiting and len(self._runner.rows) < self._limits.max_slots:
            row = self._shares.neediest(self._waiting)
            may_fit = row is not self._refused and self._limits.has_seat(row, self._runner.rows)
            if not (may_fit and self._runner.admit(row, self._waiting, urgent=False)):
                self._refused = row
                return
            self._refused = None
            self._shares.count_seat(row)
            self._waiting.remove(row)
            self.restart(row)

    def _prompt_chunks(self, room: int) -> list[Chunk]:
        if not self._prefilling:
            return []
        if self._runner.capabilities.shares_prefixes:
            for row in self._prefilling:
                row.cached = self._runner.share_prefix(row, row.first_scored)
        ready = [row for row in self._prefilling if self._length(row, room)]
        if self._favoured is None or self._favoured not in ready:
            self._favoured = self._shares.take_turn(ready)
        favoured, can_pack = self._favoured, self._runner.can_pack
        lengths = {favoured: self._length(favoured, math.ceil(room * _SET_ASIDE))}
        room -= lengths[favoured]
        for row in sorted(ready, key=_rest):
            if room > 0 and (row is favoured or all(can_pack(row, other) for other in lengths)):
                room += lengths.get(row, 0)
                lengths[row] = self._length(row, room)
                room -= lengths[row]
        for row, length in lengths.items():
            if length == _rest(row):
                del self._prefilling[row]
        return [Chunk.of_prompt(row, length) for row, length in lengths.items()]

    def _length(self, row: Row, room: int) -> int:
        return self._runner.chunk_length(row, min(_rest(row), room))


def _rest(row: Row) -> int:
    return len(row.tokens) - row.cached

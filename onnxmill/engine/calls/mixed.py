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
        self._prefilling: dict[Row, None] = {}  # the oldest first
        self._favoured: Row | None = None  # It has the part that is set aside.
        self._refused: Row | None = None  # It will not fit until a row comes or goes.

    def plan(self) -> list[Chunk]:
        if self._limits.rope_switch is not None:
            for row in filter(self._limits.has_passed_switch, self._runner.rows):
                row.first_scored = len(row.tokens) - 1
                self._start_prefill(row)
        self._admit()
        answering = [row for row in self._runner.rows if row not in self._prefilling]
        prompts = self._prompt_chunks(self._limits.prompt_room(len(answering)))
        if self._limits.speculates and self._runner.capabilities.same_bits:
            self._drafts.write(answering, len(answering) + sum(len(c.tokens) for c in prompts))
        return prompts + [Chunk.of_answer(row) for row in answering]

    def forget(self, row: Row) -> None:
        self._prefilling.pop(row, None)
        self._drafts.forget(row)
        self._refused = None

    def _admit(self) -> None:
        while self._waiting and len(self._runner.rows) < self._limits.max_slots:
            row = self._shares.neediest(self._waiting)
            if row is self._refused or not self._runner.admit(row, self._waiting, urgent=False):
                self._refused = row
                return
            self._refused = None
            self._shares.count_seat(row)
            self._waiting.remove(row)
            self._start_prefill(row)

    def _start_prefill(self, row: Row) -> None:
        row.long_rope, row.cached = self._limits.needs_long_rope(len(row.tokens)), 0
        self._prefilling[row] = None

    def _prompt_chunks(self, room: int) -> list[Chunk]:
        if not self._prefilling:
            return []
        if self._runner.capabilities.shares_prefixes:
            for row in self._prefilling:
                row.cached = self._runner.share_prefix(row, row.first_scored)
        if self._favoured not in self._prefilling:
            self._favoured = self._shares.take_turn(self._prefilling)
        favoured = self._favoured
        lengths = {favoured: min(_rest(favoured), math.ceil(room * _SET_ASIDE))}
        room -= lengths[favoured]
        for row in sorted(self._prefilling, key=_rest):
            if room and (row is favoured or all(self._runner.can_pack(row, r) for r in lengths)):
                room += lengths.get(row, 0)
                lengths[row] = min(_rest(row), room)
                room -= lengths[row]
        for row, length in lengths.items():
            if length == _rest(row):
                del self._prefilling[row]
        return [Chunk.of_prompt(row, length) for row, length in lengths.items()]


def _rest(row: Row) -> int:
    return len(row.tokens) - row.cached

"""The rows of a beam search over a model with a state, which cannot be cut back.

A beam goes on only from a row that holds a start of it and nothing more. So a row with no beam is
paused, to keep what it holds. When slots are short and no row holds a start, one begins again.
"""

from onnxmill.engine.beam_rows import BeamRows
from onnxmill.engine.beams import Continuation
from onnxmill.engine.row import Row


class StatefulBeamRows(BeamRows):
    def advance(self) -> None:
        self._share_out()
        for row in list(self._held):
            row.paused = row not in self._goals
            if not row.paused:
                self._approach(row, self._goals[row])
        self._held = {row: held for row, held in self._held.items() if row.paused}

    def _approach(self, row: Row, goal: Continuation) -> None:
        parent, held = goal[:-1], self._held
        sources = [one for one in (row, *held) if held[one] == parent[: len(held[one])]]
        if sources:
            source = max(sources, key=lambda one: len(held[one]))
            self._fork(source, row, goal, len(held[source]))
            return
        del held[row]
        # Generated tokens join the prompt only where that changes no bit, or where LongRoPE has it.
        passed_switch = self._reprefilled if self._reprefilled <= len(goal) else 0
        prefilled = len(goal) if self._scheduler.capabilities.same_bits else passed_switch
        row.tokens[self._start :] = goal[:prefilled]
        self._scheduler.restart(row)

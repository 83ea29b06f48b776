"""Layers with a state, for rows that a first call pads on the right.

Padding after a row would change its state. So it becomes zeros and moves before the row, where it
leaves the first call's state at zero.
"""

from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxmill.families.architecture import Architecture
from onnxmill.graph.cached_attention import Step
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.states import CachedStates
from onnxmill.graph.tape import Tape


class _Shift(NamedTuple):
    there: ir.Value  # [tokens]: the token that each place takes
    is_real: ir.Value  # bool [tokens, 1], by the new places
    back: ir.Value  # [tokens]


class PaddedStates(CachedStates):
    def __init__(
        self, tape: Tape, architecture: Architecture, weights: WeightIndex, step: Step
    ) -> None:
        super().__init__(tape, architecture, weights, step)
        self._step = step

    def __call__(self, number: int, x: ir.Value) -> ir.Value:
        tape, shift = self._tape, self._shift
        moved = tape.op("Where", shift.is_real, tape.op("Gather", x, shift.there), 0.0)
        return tape.op("Gather", super().__call__(number, moved), shift.back)

    @cached_property
    def _shift(self) -> _Shift:
        tape, width = self._tape, self._step.new_tokens
        lengths = tape.op("Unsqueeze", self._step.lengths, [1])
        padding = tape.op("Max", tape.op("Sub", width, lengths), 0)  # [batch, 1]
        columns = tape.op("Range", 0, width, 1)
        tokens = tape.op("Mul", tape.op("Size", lengths), width)
        starts = tape.op("Unsqueeze", tape.op("Range", 0, tokens, width), [1])

        def rolled(operator: str) -> ir.Value:
            column = tape.op("Mod", tape.op(operator, columns, padding), width)
            return tape.op("Reshape", tape.op("Add", starts, column), [-1])

        is_real = tape.op("Reshape", tape.op("GreaterOrEqual", columns, padding), [-1, 1])
        return _Shift(rolled("Sub"), is_real, rolled("Add"))

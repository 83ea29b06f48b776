"""The engine's int8 products, with as few passes over the activations as the operators allow.

Each token's row has a scale of its own, which ONNX Runtime's product cannot apply. Where the next
operation can take the scale along, the pass that applies it is left unused, and is dropped.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnxmill.graph.index import Int8Matrix, StoredMatrix
from onnxmill.graph.linear import ACTIVATION_ZERO, Products, row_peaks
from onnxmill.graph.tape import Tape
from onnxmill.quantize.int8 import LARGEST_CODE


class _Factors(NamedTuple):
    rows: ir.Value  # [tokens, width]
    scales: ir.Value  # [tokens, 1]


class EngineProducts(Products):
    def __init__(self, tape: Tape) -> None:
        super().__init__(tape, int8_activations=True)
        self._factors: dict[ir.Value, _Factors] = {}
        self._codes: dict[ir.Value, _Factors] = {}

    def __call__(self, x: ir.Value, matrix: StoredMatrix) -> ir.Value:
        if not isinstance(matrix, Int8Matrix):
            return super().__call__(x, matrix)
        if x not in self._codes:
            self._codes[x] = self._round(x, matrix.codes.shape[0])
        codes, steps = self._codes[x]
        product = self._tape.op(
            "com.microsoft.MatMulIntegerToFloat",
            *(codes, matrix.codes, 1.0, matrix.scales, ACTIVATION_ZERO),
        )
        return self._scaled(product, steps)

    def multiply(self, x: ir.Value, product: ir.Value) -> ir.Value:
        if factors := self._factors.get(product):
            return self._scaled(super().multiply(x, factors.rows), factors.scales)
        return super().multiply(x, product)

    def add(self, x: ir.Value, product: ir.Value) -> ir.Value:
        if factors := self._factors.get(product):
            return self._tape.op("com.microsoft.GatedAdd", x, *factors)
        return super().add(x, product)

    def _scaled(self, rows: ir.Value, scales: ir.Value) -> ir.Value:
        value = self._tape.op("Mul", rows, scales)
        self._factors[value] = _Factors(rows, scales)
        return value

    def _round(self, x: ir.Value, width: int) -> _Factors:
        """The rotated rows as uint8 codes and steps. Scaling a row changes only its step."""
        tape = self._tape
        rows, scales = self._factors.get(x, (x, None))
        rows = self._rotate(rows, width)
        steps = tape.op("Mul", row_peaks(tape, rows), 1 / LARGEST_CODE)
        zeros = tape.op("Expand", ACTIVATION_ZERO, tape.op("Shape", steps))
        # A row as one block, which is twice as fast as a scale for each index of axis 0.
        codes = tape.op("QuantizeLinear", rows, steps, zeros, axis=1, block_size=width)
        return _Factors(codes, steps if scales is None else tape.op("Mul", steps, scales))

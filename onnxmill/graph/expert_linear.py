"""Products with the matrices of one expert, which are cut out of the stacks as the graph runs.

ONNX Runtime prepares only constant weights. With others, its usual products overflow on some CPUs,
or give a row bits that depend on its batch. These do neither.
"""

import numpy as np
import onnx_ir as ir

from onnxmill.graph.index import BlockMatrix, FloatMatrix, Int8Matrix, StoredMatrix, StoredTensor
from onnxmill.graph.linear import Products, block_steps, row_peaks
from onnxmill.graph.tape import Tape

# Without VNNI, two products of 8-bit codes overflow their 16-bit sum, and the session entry that
# prevents it reaches only constants. So an activation goes in as two digits of 7 bits.
_LARGEST_DIGIT, _DIGIT_ZERO = 63.0, np.uint8(64)
_BASE = 2 * _LARGEST_DIGIT


class ExpertProducts(Products):
    """Takes the `stacked` of an `ExpertMatrices`."""

    def __init__(self, tape: Tape, expert: ir.Value, count: int, standard: bool) -> None:
        """`expert` is an int64 scalar. `standard` keeps to standard operators."""
        super().__init__(tape)
        self._expert, self._count, self.standard = expert, count, standard
        self._digits: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def __call__(self, x: ir.Value, matrix: StoredMatrix) -> ir.Value:
        if isinstance(matrix, Int8Matrix):
            return self._int8(self._rotate(x, matrix.codes.shape[0] // self._count), matrix)
        return super().__call__(x, matrix)

    def share(self, stacked: StoredTensor) -> ir.Value:
        """The expert's part of the first axis."""
        tape, rows = self._tape, stacked.shape[0] // self._count
        start = tape.op("Mul", self._expert, [rows])
        return tape.op("Slice", stacked, start, tape.op("Add", start, rows))

    def _float(self, x: ir.Value, matrix: FloatMatrix) -> ir.Value:
        return self._from_columns(self._columns(x), self.share(matrix.values))

    def _int8(self, x: ir.Value, matrix: Int8Matrix) -> ir.Value:
        tape, codes, scales = self._tape, self.share(matrix.codes), self.share(matrix.scales)
        if self.standard:
            return tape.op("Mul", tape.op("Gemm", x, tape.cast(codes, tape.float_type)), scales)
        if x not in self._digits:
            self._digits[x] = self._round(x)
        digits, steps = self._digits[x]
        product = tape.op(
            "com.microsoft.MatMulIntegerToFloat", digits, codes, 1.0, scales, _DIGIT_ZERO
        )
        first, second = tape.ops(2, "Split", product, num_outputs=2)
        return tape.op("Mul", tape.op("Add", first, tape.op("Div", second, _BASE)), steps)

    def _round(self, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Uint8 [2 * tokens, width], first digits first, and their steps, [tokens, 1]."""
        tape = self._tape
        steps = tape.op("Div", row_peaks(tape, x), _LARGEST_DIGIT)
        exact = tape.op("Div", x, steps)
        first = tape.op("Round", exact)
        second = tape.op("Mul", tape.op("Sub", exact, first), _BASE)
        both = tape.op("Concat", first, second, axis=0)
        return tape.op("QuantizeLinear", both, 1.0, _DIGIT_ZERO), steps

    def _blocks(self, x: ir.Value, matrix: BlockMatrix) -> ir.Value:
        """Widened here, which is also faster than `MatMulNBits` on weights that it cannot pack."""
        tape, size, blocks = self._tape, matrix.block_size, matrix.scales.shape[1]
        codes, zeros = self.share(matrix.codes), self.share(matrix.zeros)
        if matrix.bits == 4:
            # A block's even inputs come before its odd ones, which spares interleaving the codes.
            codes = self._halves(codes)
            pairs = tape.op("Reshape", x, [-1, blocks, size // 2, 2])
            columns = tape.op("Flatten", tape.op("Transpose", pairs, perm=[1, 3, 2, 0]), axis=3)
            padded = tape.op("Flatten", self._halves(tape.op("Unsqueeze", zeros, [2])))
            zeros = tape.op("Slice", padded, [0], [blocks], [1])
        else:
            columns = self._columns(x)
        steps = block_steps(tape, self.share(matrix.scales), self.share(matrix.units))
        by_block = tape.op(
            "DequantizeLinear",
            tape.op("Reshape", codes, [-1, size]),
            *(tape.op("Reshape", part, [-1]) for part in (steps, zeros)),
            axis=0,
        )
        return self._from_columns(columns, tape.op("Reshape", by_block, [-1, matrix.width]))

    def _halves(self, packed: ir.Value) -> ir.Value:
        """The low 4 bits of each byte and then the high ones, along axis 2."""
        tape = self._tape
        low = tape.op("BitwiseAnd", packed, np.uint8(15))
        high = tape.op("BitShift", packed, np.uint8(4), direction="RIGHT")
        return tape.op("Concat", low, high, axis=2)

    def _columns(self, x: ir.Value) -> ir.Value:
        # `Flatten` changes nothing, but keeps ONNX Runtime from undoing the transposition.
        return self._tape.op("Flatten", self._tape.op("Transpose", x))

    def _from_columns(self, columns: ir.Value, weights: ir.Value) -> ir.Value:
        """[tokens, outputs] from [inputs, tokens] and [outputs, inputs].

        Given rows, MLAS has a kernel of its own for a lone one, and cuts the sums by each thread's
        share of the work. Given columns, it always sums in the same order.
        """
        return self._tape.op("Gemm", columns, weights, transA=1, transB=1)

"""Products with stored matrices in standard operators: each is widened to float32 as it runs."""

from dataclasses import replace

import onnx_ir as ir

from onnxmill.graph.index import BlockMatrix, FloatMatrix, Int8Matrix, StoredTensor
from onnxmill.graph.linear import Products, scale_blocks


class PlainProducts(Products):
    def _float(self, x: ir.Value, matrix: FloatMatrix) -> ir.Value:
        tape = self._tape
        if matrix.values.dtype == tape.float_type:
            return super()._float(x, matrix)
        return tape.op("Gemm", x, self._widen(matrix.values, after=x), transB=1)

    def _int8(self, x: ir.Value, matrix: Int8Matrix) -> ir.Value:
        tape = self._tape
        product = tape.op("Gemm", x, self._widen(matrix.codes, after=x))
        return tape.op("Mul", product, matrix.scales)

    def _blocks(self, x: ir.Value, matrix: BlockMatrix) -> ir.Value:
        tape = self._tape
        codes, zeros, scales = matrix.codes, matrix.zeros, matrix.scales
        if matrix.bits == 4:
            codes, zeros = _as_nibbles(codes), _as_nibbles(zeros)
        # A row of zero points is padded to whole bytes.
        unpadded = tape.op("Slice", self._widen(zeros, after=x), [0], [scales.shape[1]], [1])
        steps = tape.op("Mul", self._widen(scales, after=x), matrix.units)
        blocks = scale_blocks(tape, self._widen(codes, after=x), unpadded, steps)
        return tape.op("Gemm", x, tape.op("Reshape", blocks, [-1, matrix.width]), transB=1)

    def _widen(self, tensor: StoredTensor, after: ir.Value) -> ir.Value:
        """The tensor as float32, computed no sooner than `after`.

        Left alone, ONNX Runtime widens every matrix at load or ahead of the first layer, and the
        model takes the memory of fp32. A zero that it cannot foresee holds each one back.
        """
        tape = self._tape
        zero = tape.op("Min", tape.op("Size", after), 0)
        if tensor.dtype.is_floating_point():
            held_back = tape.op("Reshape", tensor, tape.op("Add", list(tensor.shape), zero))
            return tape.cast(held_back, tape.float_type)
        one = tape.op("Add", tape.cast(zero, tape.float_type), 1.0)
        return tape.op("DequantizeLinear", tensor, one)


def _as_nibbles(packed: StoredTensor) -> StoredTensor:
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    return replace(packed, name=f"{packed.name}.nibbles", dtype=ir.DataType.UINT4, shape=shape)

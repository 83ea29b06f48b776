"""Products with stored matrices in standard operators: each is widened to float32 as it runs."""

import math
from dataclasses import replace

import onnx_ir as ir

from onnxmill.graph.index import BlockMatrix, FloatMatrix, Int8Matrix, StoredTensor
from onnxmill.graph.linear import Products


class PlainProducts(Products):
    standard = True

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
        (outputs, blocks), size = matrix.scales.shape, matrix.block_size
        steps = tape.op("Mul", self._widen(matrix.scales, after=x), matrix.units)
        codes = _unpacked(matrix.codes, matrix.bits, outputs)
        weights = tape.op("DequantizeLinear", codes, steps, axis=1, block_size=size)

        # The zero points get a small product of their own, which spares two copies of the weights.
        padded = self._widen(_unpacked(matrix.zeros, matrix.bits, outputs), after=x)
        offsets = tape.op("Mul", tape.op("Slice", padded, [0], [blocks], [1]), steps)
        sums = tape.op("ReduceSum", tape.op("Reshape", x, [-1, blocks, size]), [2], keepdims=0)
        shifted = tape.op("Gemm", x, weights, transB=1)
        return tape.op("Sub", shifted, tape.op("Gemm", sums, offsets, transB=1))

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


def _unpacked(packed: StoredTensor, bits: int, rows: int) -> StoredTensor:
    """The same bytes as a matrix of codes. A row of 4-bit ones is padded to whole bytes."""
    dtype = ir.DataType.UINT4 if bits == 4 else ir.DataType.UINT8
    shape = (rows, math.prod(packed.shape[1:]) * 8 // bits)
    return replace(packed, name=f"{packed.name}.unpacked", dtype=dtype, shape=shape)

"""Streams encoded weights into `weights.data`."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.build.schemes import BlockScheme, Scheme
from onnxmill.errors import UnsupportedModelError
from onnxmill.families.weights import Weight
from onnxmill.graph.index import BlockMatrix, FloatMatrix, Int8Matrix, StoredMatrix, StoredTensor
from onnxmill.quantize.blocks import pack, quantize_blocks
from onnxmill.quantize.int8 import quantize_int8

_ALIGNMENT = 64  # kernels read the mapped file with vector loads


class WeightsWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def matrix(self, name: str, weight: Weight, scheme: Scheme) -> StoredMatrix:
        if isinstance(scheme, BlockScheme):
            return self._block_matrix(name, weight, scheme)
        if scheme == "int8":
            return self._int8_matrix(name, weight)
        return FloatMatrix(self.floats(name, weight.blocks(), half=scheme == "fp16"))

    def floats(self, name: str, blocks: Iterable[NDArray[np.float32]], half: bool) -> StoredTensor:
        return self._write(name, (_halve(name, block) if half else block for block in blocks))

    def _int8_matrix(self, name: str, weight: Weight) -> Int8Matrix:
        # The kernel wants [inputs, outputs], so the codes gather in memory, at a byte each.
        outputs, inputs = weight.shape
        codes, scales = np.empty((inputs, outputs), np.int8), np.empty(outputs, np.float32)
        done = 0
        for block in weight.blocks():
            rows = slice(done, done + len(block))
            codes[:, rows], scales[rows] = quantize_int8(block)
            done = rows.stop
        return Int8Matrix(self._write(name, [codes]), self._write(f"{name}.scales", [scales]))

    def _block_matrix(self, name: str, weight: Weight, scheme: BlockScheme) -> BlockMatrix:
        bits = scheme.bits
        codes, scales, zeros = [], [], []
        for block in weight.blocks():
            rounded = quantize_blocks(block, bits, scheme.block_size)
            codes.append(pack(rounded.codes, bits))
            scales.append(rounded.scales)
            zeros.append(pack(rounded.zeros, bits))
        return BlockMatrix(
            bits,
            scheme.block_size,
            codes=self._write(name, codes),
            scales=self._write(f"{name}.scales", scales),
            zeros=self._write(f"{name}.zeros", zeros),
        )

    def _write(self, name: str, blocks: Iterable[NDArray[Any]]) -> StoredTensor:
        """Append the blocks as one tensor, stacked along their first axis."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, rows = self._file.tell(), 0
        for block in blocks:
            self._file.write(np.ascontiguousarray(block).data)
            rows += len(block)
        dtype, shape = ir.DataType.from_numpy(block.dtype), (rows, *block.shape[1:])
        return StoredTensor(name, dtype, shape, offset, length=self._file.tell() - offset)


def _halve(name: str, block: NDArray[np.float32]) -> NDArray[np.float16]:
    if (largest := np.abs(block).max()) > np.finfo(np.float16).max:
        raise UnsupportedModelError(
            f"{name} holds {largest:.3g}, beyond fp16's range. Export for the cpu provider."
        )
    return block.astype(np.float16)

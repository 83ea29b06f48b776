"""Streams encoded weights into `weights.data`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.errors import UnsupportedModelError
from onnxmill.exporting.native.schemes import Scheme
from onnxmill.families.weights import Weight
from onnxmill.graph.index import BlockMatrix, FloatMatrix, Int8Matrix, StoredMatrix, StoredTensor
from onnxmill.quantize.blocks import Blocks, BlockScheme, pack, quantize_blocks
from onnxmill.quantize.int8 import quantize_int8
from onnxmill.quantize.rotation import rotate

ALIGNMENT = 64  # kernels read the mapped file with vector loads
_ROWS_AT_ONCE = 256


class Rounded(NamedTuple):
    """A calibrated matrix. Its input is multiplied by `balance`, and its weights were divided."""

    blocks: Blocks
    bits: int
    balance: NDArray[np.float32]  # [inputs], each value exact in float16

    def rows(self) -> Iterator[NDArray[np.float32]]:
        """The matrix that this stands for, some outputs at a time."""
        for start in range(0, len(self.blocks.codes), _ROWS_AT_ONCE):
            part = Blocks._make(array[start : start + _ROWS_AT_ONCE] for array in self.blocks)
            yield rotate(part.values()) * self.balance


class WeightsWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._balances: dict[bytes, StoredTensor] = {}

    def matrix(self, name: str, weight: Weight, scheme: Scheme | Rounded) -> StoredMatrix:
        if isinstance(scheme, Rounded):
            return self._calibrated(name, scheme)
        if isinstance(scheme, BlockScheme):
            parts = [quantize_blocks(rows, scheme) for rows in weight.blocks()]
            return self._blocks(name, parts, scheme.bits)
        if scheme == "int8":
            return self.int8_matrix(name, weight.shape, weight.blocks())
        return FloatMatrix(self.floats(name, weight.blocks(), half=scheme == "fp16"))

    def floats(self, name: str, blocks: Iterable[NDArray[np.float32]], half: bool) -> StoredTensor:
        return self._write(name, (_halve(name, block) if half else block for block in blocks))

    def int8_matrix(
        self, name: str, shape: tuple[int, ...], blocks: Iterable[NDArray[np.float32]]
    ) -> Int8Matrix:
        # The kernel wants [inputs, outputs], so the codes gather in memory, at a byte each.
        outputs, inputs = shape
        codes, scales = np.empty((inputs, outputs), np.int8), np.empty(outputs, np.float32)
        done = 0
        for block in blocks:
            rows = slice(done, done + len(block))
            codes[:, rows], scales[rows] = quantize_int8(block)
            done = rows.stop
        return Int8Matrix(self._write(name, [codes]), self._write(f"{name}.scales", [scales]))

    def _calibrated(self, name: str, matrix: Rounded) -> BlockMatrix:
        # Matrices with one input share its balance, so that a graph prepares the input once.
        if (key := matrix.balance.tobytes()) not in self._balances:
            self._balances[key] = self.floats(f"{name}.balance", [matrix.balance], half=True)
        return self._blocks(name, [matrix.blocks], matrix.bits, self._balances[key])

    def _blocks(
        self, name: str, parts: Sequence[Blocks], bits: int, balance: StoredTensor | None = None
    ) -> BlockMatrix:
        return BlockMatrix(
            bits,
            block_size=parts[0].codes.shape[2],
            codes=self._write(name, (pack(part.codes, bits) for part in parts)),
            zeros=self._write(f"{name}.zeros", (pack(part.zeros, bits) for part in parts)),
            scales=self._write(f"{name}.scales", (part.scales for part in parts)),
            units=self._write(f"{name}.units", (part.units for part in parts)),
            balance=balance,
        )

    def _write(self, name: str, blocks: Iterable[NDArray[Any]]) -> StoredTensor:
        """Append the blocks as one tensor, stacked along their first axis."""
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        offset, rows = self._file.tell(), 0
        for block in blocks:
            self._file.write(np.ascontiguousarray(block).data)
            rows += len(block)
        dtype, shape = ir.DataType.from_numpy(block.dtype), (rows, *block.shape[1:])
        return StoredTensor(name, dtype, shape, offset, length=self._file.tell() - offset)


def _halve(name: str, block: NDArray[np.float32]) -> NDArray[np.float16]:
    if (largest := np.abs(block).max()) > np.finfo(np.float16).max:
        raise UnsupportedModelError(
            f"{name} holds {largest:.3g}, beyond fp16's range. "
            "Export it with --provider cpu --precision int8."
        )
    return block.astype(np.float16)

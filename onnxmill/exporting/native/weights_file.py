"""Streams encoded weights into `weights.data`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.errors import UnsupportedModelError
from onnxmill.exporting.native.schemes import Scheme
from onnxmill.families.weights import Weight
from onnxmill.graph.index import (
    BlockMatrix,
    ExpertMatrices,
    FloatMatrix,
    Int8Matrix,
    StoredMatrix,
    StoredTensor,
    map_tensors,
    own_tensors,
)
from onnxmill.quantize.blocks import Blocks, BlockScheme, pack, quantize_blocks
from onnxmill.quantize.int8 import Carries, quantize_int8

ALIGNMENT = 64  # kernels read the mapped file with vector loads


class Rounded(NamedTuple):
    """A calibrated matrix. Its input is multiplied by `balance`, and its weights were divided."""

    blocks: Blocks
    bits: int
    balance: NDArray[np.float32] | None  # [inputs], each value exact in float16


# How to round a matrix, or the matrix as calibration rounded it
Rounding: TypeAlias = Scheme | Carries | Rounded
# For a stack of experts: one for them all, or each one's by its number
StackRounding: TypeAlias = Rounding | Callable[[int], Rounding]


def rounding_of(expert: int, stack: StackRounding) -> Rounding:
    return stack(expert) if callable(stack) else stack


class WeightsWriter:
    def __init__(self, file: BinaryIO, balances: Mapping[bytes, StoredTensor] = {}) -> None:
        """`balances` are those that are stored already."""
        self._file, self._balances = file, dict(balances)

    def matrix(self, name: str, weight: Weight, scheme: Rounding) -> StoredMatrix:
        if isinstance(scheme, Rounded):
            return self._blocks(name, [scheme.blocks], scheme.bits, self._balance(name, scheme))
        if isinstance(scheme, BlockScheme):
            parts = [quantize_blocks(rows, scheme) for rows in weight.blocks()]
            return self._blocks(name, parts, scheme.bits)
        if isinstance(scheme, Carries):
            return self._int8(name, weight, scheme)
        if scheme == "int8":
            return self._int8(name, weight)
        return FloatMatrix(self.floats(name, weight.blocks(), half=scheme == "fp16"))

    def experts(
        self, name: str, weights: Sequence[Weight], rounding: StackRounding
    ) -> ExpertMatrices:
        """Each expert is encoded alone, and its tensors then go to their places in the stacks."""
        count, stacks = len(weights), None
        for expert, weight in enumerate(weights):
            scheme, encoded = rounding_of(expert, rounding), BytesIO()
            if isinstance(scheme, Rounded):
                self._balance(name, scheme)
            matrix = WeightsWriter(encoded, self._balances).matrix(name, weight, scheme)
            if stacks is None:
                stacks = ExpertMatrices(count, map_tensors(matrix, lambda t: self._room(t, count)))
            places = own_tensors(stacks[expert])
            for field, tensor in own_tensors(matrix).items():
                self._file.seek(places[field].offset)
                self._file.write(encoded.getbuffer()[tensor.offset :][: tensor.length])
        assert stacks is not None
        return stacks

    def floats(self, name: str, blocks: Iterable[NDArray[np.float32]], half: bool) -> StoredTensor:
        return self._write(name, (_halve(name, block) if half else block for block in blocks))

    def _int8(self, name: str, weight: Weight, carries: Carries | None = None) -> Int8Matrix:
        # The kernel wants [inputs, outputs], so the codes gather in memory, at a byte each.
        outputs, inputs = weight.shape
        codes, scales = np.empty((inputs, outputs), np.int8), np.empty(outputs, np.float32)
        done = 0
        for block in weight.blocks():
            rows = slice(done, done + len(block))
            codes[:, rows], scales[rows] = quantize_int8(block, carries)
            done = rows.stop
        return Int8Matrix(self._write(name, [codes]), self._write(f"{name}.scales", [scales]))

    def _balance(self, name: str, matrix: Rounded) -> StoredTensor | None:
        if matrix.balance is None:
            return None
        # Matrices with one input share its balance, so that a graph prepares the input once.
        if (key := matrix.balance.tobytes()) not in self._balances:
            self._balances[key] = self.floats(f"{name}.balance", [matrix.balance], half=True)
        return self._balances[key]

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

    def _room(self, tensor: StoredTensor, count: int) -> StoredTensor:
        """Skip the bytes for a stack of that many such tensors."""
        offset, length = self._file.tell() + -self._file.tell() % ALIGNMENT, count * tensor.length
        self._file.seek(offset + length)
        shape = (count * tensor.shape[0], *tensor.shape[1:])
        return replace(tensor, shape=shape, offset=offset, length=length)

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

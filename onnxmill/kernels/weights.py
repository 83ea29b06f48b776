"""Packs the matrices of `weights.data` as the kernels read them.

Each is mapped only while it is packed, so the weights are in memory once.
"""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.graph.index import (
    BlockMatrix,
    ExpertMatrices,
    FloatMatrix,
    Int8Matrix,
    StoredMatrix,
    StoredTensor,
    WeightIndex,
)
from onnxmill.kernels.library import Library
from onnxmill.kernels.memory import zeroed_bytes

_GROUP = 64
_EXPERT_BYTES_AT_ONCE = 16 << 20  # A mapping for each small expert would take longer than packing.
_FLOAT, _UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


class Encoding(IntEnum):
    FLOAT32 = 0
    INT8 = 1
    BLOCKS4 = 2
    BLOCKS8 = 3


class _Shape(NamedTuple):
    encoding: Encoding
    inputs: int
    outputs: int
    block: int
    experts: int = 1


class _CStoredMatrix(ctypes.Structure):
    """`StoredMatrix` of c/target.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _Shape._fields),
        *((name, ctypes.c_void_p) for name in ("codes", "zeros", "scales", "units", "bias")),
    )


@dataclass(frozen=True)
class PackedWeights:
    data: NDArray[np.uint8]
    offsets: dict[str, int]  # by matrix, or stack of experts; its bias is packed with it


def read_tensor(file: Path, tensor: StoredTensor) -> NDArray[Any]:
    """Mapped, not copied. A ValueError if the file ends too soon."""
    return np.memmap(file, tensor.dtype.numpy(), "r", tensor.offset, tensor.shape)


def pack_weights(library: Library, file: Path, index: WeightIndex, threads: int) -> PackedWeights:
    functions, target = library.functions, library.target_number
    # The embedding goes first, so that an offset of 0 can mean that a product has no gate.
    names = sorted([*index.matrices, *index.experts], key=lambda name: name != "embedding")
    described = {name: _describe(index, name) for name in names}
    sizes = {
        name: functions.onnxmill_packed_bytes(target, ctypes.byref(_CStoredMatrix(*shape)))
        for name, (shape, _) in described.items()
    }
    if unfit := [name for name, size in sizes.items() if not size]:
        raise ValueError(f"{unfit[0]} has a shape that no export writes.")
    *starts, end = accumulate(sizes.values(), initial=0)
    packed = PackedWeights(zeroed_bytes(end), dict(zip(sizes, starts, strict=True)))

    def pack(name: str, experts: range) -> None:
        shape, tensors = described[name]
        arrays = {
            field: read_tensor(file, tensor)[experts.start : experts.stop]
            for field, tensor in tensors.items()
        }
        to = packed.data.ctypes.data + packed.offsets[name]
        for row, expert in enumerate(experts):
            addresses = {field: a.ctypes.data + row * a.strides[0] for field, a in arrays.items()}
            stored = _CStoredMatrix(*shape, **addresses)
            functions.onnxmill_pack_one(target, ctypes.byref(stored), expert, to)

    jobs = list[tuple[str, range]]()
    # The largest go first, while there is still room to hold them twice.
    for name in sorted(names, key=lambda n: sizes[n] // described[n][0].experts, reverse=True):
        experts = range(described[name][0].experts)
        step = max(1, _EXPERT_BYTES_AT_ONCE * len(experts) // sizes[name])
        jobs += [(name, experts[start : start + step]) for start in experts[::step]]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda job: pack(*job), jobs))
    return packed


def _describe(index: WeightIndex, name: str) -> tuple[_Shape, dict[str, StoredTensor]]:
    """Also the tensors by their field in C, as [experts, what packing will read of each]."""
    stack = index.experts.get(name) or ExpertMatrices(1, index.matrices[name])
    shape, parts = _parts(stack[0])
    _, stacked = _parts(stack.stacked)
    tensors = {field: (stacked[field][0], *part[1:]) for field, part in parts.items()}
    if bias := index.tensors.get(f"{name}.bias"):
        tensors["bias"] = (bias, _FLOAT, shape.outputs)
    for tensor, dtype, count in tensors.values():
        size = math.prod(tensor.shape)
        if (tensor.dtype, size) != (dtype, stack.count * count) or tensor.offset % 4:
            raise ValueError(f"{tensor.name} does not fit its matrix.")
    return shape._replace(experts=stack.count), {
        field: replace(tensor, shape=(stack.count, count))
        for field, (tensor, _, count) in tensors.items()
    }


def _parts(matrix: StoredMatrix) -> tuple[_Shape, dict[str, tuple[StoredTensor, ir.DataType, int]]]:
    match matrix:
        case FloatMatrix(values):
            outputs, inputs = values.shape
            shape = _Shape(Encoding.FLOAT32, inputs, outputs, _GROUP)
            return shape, {"codes": (values, _FLOAT, outputs * inputs)}
        case Int8Matrix(codes, scales):
            inputs, outputs = codes.shape
            return _Shape(Encoding.INT8, inputs, outputs, _GROUP), {
                "codes": (codes, ir.DataType.INT8, outputs * inputs),
                "units": (scales, _FLOAT, outputs),
            }
        case BlockMatrix(bits, block_size, codes, zeros, scales, units):
            outputs, blocks = scales.shape
            encoding = Encoding[f"BLOCKS{bits}"]
            return _Shape(encoding, matrix.width, outputs, block_size), {
                "codes": (codes, _UINT8, outputs * matrix.width * bits // 8),
                "zeros": (zeros, _UINT8, outputs * math.ceil(blocks * bits / 8)),
                "scales": (scales, _UINT8, outputs * blocks),
                "units": (units, _FLOAT, outputs),
            }

"""Random matrices in each encoding of `weights.data`, and rows to multiply them by."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxmill.graph.index import (
    BlockMatrix,
    ExpertMatrices,
    FloatMatrix,
    Int8Matrix,
    StoredTensor,
    WeightIndex,
)
from onnxmill.quantize.blocks import pack
from tests.kernels.reference import rotate

# By name: the bits, and the size of a block that has a scale and a zero point.
ENCODINGS = {"fp32": (32, None), "int8": (8, None)} | {
    f"{bits}-bit blocks of {size}": (bits, size) for bits in (4, 8) for size in (16, 32, 64)
}
INT4 = "4-bit blocks of 32"


@dataclass(frozen=True, eq=False)
class Matrix:
    bits: int
    block: int | None
    parts: dict  # as they are stored: codes, and any of zeros, scales, units and bias
    weights: np.ndarray  # float64 [outputs, inputs]: what they stand for, before any rotation


def random_matrix(random, encoding, outputs, inputs, bias=False, extreme=False):
    """Its products with normal rows are about normal. `extreme` gives each row an end's code."""
    bits, block = ENCODINGS[encoding]
    low, high = (0, 2**bits - 1) if block else (-128, 127)
    ends = np.resize([low, high], (outputs, 1))
    codes = ends.repeat(inputs, 1) if extreme else random.integers(low, high + 1, (outputs, inputs))
    if bits == 32:
        values = random.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)
        parts, weights = {"codes": values}, values.astype(np.float64)
    else:
        parts = {"codes": np.ascontiguousarray(codes.T, np.int8)}
        if block:
            shape = (outputs, inputs // block)
            zeros = high - codes[:, ::block] if extreme else random.integers(0, high + 1, shape)
            scales = random.integers(1, 256, shape)
            parts = {
                "codes": pack(codes.astype(np.uint8).reshape(*shape, block), bits),
                "zeros": pack(zeros.astype(np.uint8), bits),
                "scales": scales.astype(np.uint8),
            }
            codes = (codes - zeros.repeat(block, 1)) * scales.repeat(block, 1)
        parts["units"] = near_one(random, outputs) / np.float32(codes.std() * inputs**0.5)
        weights = rotate(codes * parts["units"].astype(np.float64)[:, None])
    if bias:
        parts["bias"] = normal(random, outputs)
    return Matrix(bits, block, parts, weights)


def members(matrix):
    """A list stands for a stack of experts."""
    return matrix if isinstance(matrix, list) else [matrix]


def write_matrices(file, matrices):
    """As a `weights.data`, whose index this returns."""
    index = WeightIndex({}, {})
    with file.open("wb") as out:

        def write(name, array):
            dtype, offset = ir.DataType.from_numpy(array.dtype), out.tell()
            out.write(array.tobytes() + bytes(-array.nbytes % 4))
            return StoredTensor(name, dtype, array.shape, offset, array.nbytes)

        for name, given in matrices.items():
            first, *_ = stack = members(given)
            stored = {
                part: write(f"{name}.{part}", np.concatenate([one.parts[part] for one in stack]))
                for part in first.parts
            }
            if bias := stored.pop("bias", None):
                index.tensors[bias.name] = bias
            if first.block:
                matrix = BlockMatrix(first.bits, first.block, **stored)
            else:
                matrix = (FloatMatrix if first.bits == 32 else Int8Matrix)(*stored.values())
            if given is stack:
                index.experts[name] = ExpertMatrices(len(stack), matrix)
            else:
                index.matrices[name] = matrix
    return index


def lossless_rows(random, rows, width):
    """Once rotated, they round to 8 bits without loss, in blocks of 16, 32 or 64.

    So the plain product is the right answer, and no tolerance need allow for rounding.
    """
    codes = random.integers(-127, 128, (rows, width))
    for start in range(0, width, 16):
        peaks = random.integers(start, min(start + 16, width), rows)
        codes[np.arange(rows), peaks] = random.choice([-127, 127], rows)
    steps = random.uniform(0.005, 0.02, (rows, -(-width // 64))).repeat(64, 1)[:, :width]
    return rotate(codes * steps).astype(np.float32)


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def near_one(random, *shape):
    return random.uniform(0.6, 1.6, shape).astype(np.float32)

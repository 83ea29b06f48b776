"""Holds an index that was read from a file to the shapes that its architecture calls for."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeAlias

import onnx_ir as ir

from onnxmill.families.architecture import Architecture
from onnxmill.graph.index import (
    BlockMatrix,
    FloatMatrix,
    Int8Matrix,
    StoredMatrix,
    StoredTensor,
    WeightIndex,
    cache_scale_names,
)
from onnxmill.graph.rotary import COS, SIN

_FLOAT, _BYTE = ir.DataType.FLOAT, ir.DataType.UINT8

_Expected: TypeAlias = tuple[StoredTensor, ir.DataType, tuple[float, ...]]


def misplaced(tensors: Iterable[StoredTensor], file_size: int) -> Iterator[str]:
    """The tensors that do not have exactly their bytes to themselves, inside the file."""
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    for tensor in ordered:
        needed = math.prod(tensor.shape) * tensor.dtype.itemsize
        if not 0 <= tensor.offset < tensor.offset + needed <= file_size or tensor.length != needed:
            yield tensor.name
    yield from (a.name for a, b in pairwise(ordered) if a.offset + a.length > b.offset)


def misshapen(architecture: Architecture, weights: WeightIndex) -> Iterator[str]:
    shapes = _shapes(architecture)
    if weights.tensors[COS].shape[1:] == shapes[COS][1:]:  # Rotary tables may have rows to spare.
        shapes |= dict.fromkeys((COS, SIN), max(shapes[COS], weights.tensors[COS].shape))
    expected: list[_Expected] = [(t, _FLOAT, shapes[name]) for name, t in weights.tensors.items()]
    for name, matrix in weights.matrices.items():
        expected += _parts(matrix, *shapes[name])
    return (one.name for one, dtype, shape in expected if (one.dtype, one.shape) != (dtype, shape))


def _shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Of all that such a model may have. Matrices are [outputs, inputs]."""
    hidden, layout = architecture.hidden_size, architecture.head_layout
    qkv, attended = sum(layout.qkv_sizes), layout.qkv_sizes[0]
    table = (architecture.vocab_size, hidden)
    shapes: dict[str, tuple[int, ...]] = {"embedding": table, "head": table}
    shapes["final_norm"] = (hidden,)
    for number, layer in enumerate(architecture.layers):
        roles = {
            "qkv": (qkv, hidden),
            "attention_out": (hidden, attended),
            **dict.fromkeys(("gate", "up"), (layer.mlp.size, hidden)),
            "down": (hidden, layer.mlp.size),
            **dict.fromkeys(("query_norm", "key_norm"), (layout.head_size,)),
            **{f"{at}_norm": (hidden,) for at in ("attention", "attention_out", "mlp", "mlp_out")},
        }
        shapes |= {f"layers.{number}.{role}": shape for role, shape in roles.items()}
        shapes |= zip(cache_scale_names(number), ((qkv,), (attended,)), strict=True)
    shapes |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    rows = architecture.context_length + (layout.long_rope.switch if layout.long_rope else 0)
    return shapes | dict.fromkeys((COS, SIN), (rows, len(layout.rope.frequencies)))


def _parts(matrix: StoredMatrix, outputs: int, inputs: int) -> Iterator[_Expected]:
    match matrix:
        case FloatMatrix():
            yield matrix.values, _FLOAT, (outputs, inputs)
        case Int8Matrix():
            yield matrix.codes, ir.DataType.INT8, (inputs, outputs)
            yield matrix.scales, _FLOAT, (outputs,)
        case BlockMatrix(bits=bits, block_size=size):
            blocks = inputs / size
            yield matrix.codes, _BYTE, (outputs, blocks, size * bits / 8)
            yield matrix.zeros, _BYTE, (outputs, math.ceil(blocks * bits / 8))
            yield matrix.scales, _BYTE, (outputs, blocks)
            yield matrix.units, _FLOAT, (outputs, 1)
            if matrix.balance:
                yield matrix.balance, ir.DataType.FLOAT16, (inputs,)

"""The bytes of an int4 artifact besides its layers' matrices, known before any is rounded."""

import math

import onnx_ir as ir

from onnxmill.artifact import Provider
from onnxmill.exporting.native.exporter import build_graphs
from onnxmill.exporting.native.schemes import TOKEN_TABLES, block_scheme, stored_bytes
from onnxmill.exporting.native.weights_file import ALIGNMENT
from onnxmill.families.architecture import Architecture
from onnxmill.families.weights import Shapes
from onnxmill.graph.index import BlockMatrix, StoredTensor, WeightIndex, cache_scale_names
from onnxmill.graph.rotary import rotary_tables

_CONFIG_BYTES = 4096  # onnxmill.json and genai_config.json
_BYTES_PER_ID = 16  # in onnxmill.json
_FAR = 10**12  # A graph spells offsets and lengths out, and no real one has more digits.


def overhead_bytes(
    architecture: Architecture, weights: Shapes, provider: Provider, int8_cache: bool
) -> int:
    """An upper bound, within a few hundred kilobytes. The tokenizer is not counted."""
    float_type = ir.DataType.FLOAT if provider == "cpu" else ir.DataType.FLOAT16
    shapes = {name: table.shape for name, table in rotary_tables(architecture).items()}
    shapes |= {name: shape for name, shape in weights.items() if len(shape) == 1}
    if int8_cache:
        for layer, mixer in enumerate(architecture.mixers):
            sizes = mixer.qkv_sizes
            shapes |= zip(cache_scale_names(layer), [(sum(sizes),), sizes[:1]], strict=True)
    index = WeightIndex({}, {name: _tensor(name, float_type, *s) for name, s in shapes.items()})
    small = list(index.tensors.values())
    total = _CONFIG_BYTES + _BYTES_PER_ID * len(architecture.masked_token_ids)

    for name, shape in weights.items():
        if len(shape) == 2:
            matrix = index.matrices[name] = _matrix(name, *shape)
            small += [matrix.balance] if matrix.balance else []
            total += 4 * ALIGNMENT
            if name in TOKEN_TABLES:
                total += stored_bytes(shape, block_scheme(name, shape[1]))
    total += sum(
        ALIGNMENT + math.prod(tensor.shape) * tensor.dtype.bitwidth // 8 for tensor in small
    )

    graphs = build_graphs(architecture, index, provider).values()
    return total + sum(ir.to_proto(graph).ByteSize() for graph in graphs)


def _matrix(name: str, outputs: int, inputs: int) -> BlockMatrix:
    bits, size = block_scheme(name, inputs)
    blocks, byte = inputs // size, ir.DataType.UINT8
    balance = _tensor(f"{name}.balance", ir.DataType.FLOAT16, inputs)
    return BlockMatrix(
        bits,
        size,
        codes=_tensor(name, byte, outputs, blocks, size * bits // 8),
        zeros=_tensor(f"{name}.zeros", byte, outputs, -(-blocks * bits // 8)),
        scales=_tensor(f"{name}.scales", byte, outputs, blocks),
        units=_tensor(f"{name}.units", ir.DataType.FLOAT, outputs, 1),
        balance=None if name in TOKEN_TABLES else balance,
    )


def _tensor(name: str, dtype: ir.DataType, *shape: int) -> StoredTensor:
    return StoredTensor(name, dtype, shape, offset=_FAR, length=_FAR)

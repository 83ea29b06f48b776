"""`max_size`: which scheme each matrix gets, so that the whole artifact fits."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxmill.artifact import Provider, is_half
from onnxmill.errors import BadInputError
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.schemes import (
    BLOCK_SIZES,
    choose_scheme,
    expert_count,
    is_stack,
    is_token_table,
    stored_bytes,
    widest_scheme,
)
from onnxmill.exporting.native.weights_file import ALIGNMENT
from onnxmill.families.architecture import Architecture
from onnxmill.families.weights import Shapes
from onnxmill.graph.index import (
    BlockMatrix,
    ExpertMatrices,
    FloatMatrix,
    StoredTensor,
    WeightIndex,
    cache_scale_names,
)
from onnxmill.graph.interfaces import build_graphs
from onnxmill.graph.rotary import table_shapes
from onnxmill.graph.steps import layer_steps
from onnxmill.quantize.allocation import Option, allocate
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.quantize.gptq import factor, quantize_gptq
from onnxmill.quantize.rotation import rotate

_CONFIG_BYTES = 4096  # onnxmill.json and genai_config.json
_BYTES_PER_ID = 16  # in onnxmill.json
_FAR = 10**12  # A graph spells offsets and lengths out, and no real one has more digits.


def least_size(
    architecture: Architecture, shapes: Shapes, provider: Provider, int8_cache: bool
) -> int:
    """The bytes of the smallest int4 artifact, less its tokenizer."""
    overhead = overhead_bytes(architecture, shapes, provider, int8_cache)
    matrices = (shapes[name] for step in layer_steps(architecture) for name in step.matrices)
    return overhead + sum(min(_sizes(shape).values()) for shape in matrices)


def too_small(size: int, least: int, caveat: str = "") -> BadInputError:
    return BadInputError(
        f"This model does not fit in {size:,} bytes at int4. The smallest possible "
        f"max_size is {math.ceil(least / 1e5) / 10:.1f}MB{caveat}."
    )


class Budget:
    def __init__(
        self, exported: Exported, usual: Mapping[str, BlockScheme], size: int, overhead: int
    ) -> None:
        """`usual` has the layers' matrices, and `overhead` the bytes of all else. Refuses a size
        that they cannot be brought to."""
        self._usual = usual
        self._sizes = {name: _sizes(exported.weights[name].shape) for name in usual}
        self._bytes = size - overhead
        least = overhead + sum(min(sizes.values()) for sizes in self._sizes.values())
        if size < least:
            raise too_small(size, least)

    def spend(self, losses: Mapping[str, float]) -> dict[str, BlockScheme]:
        """`losses` has the KL that each matrix causes alone, in its usual scheme."""
        options = {
            name: [
                Option(size, losses[name] * _error(scheme) / _error(self._usual[name]))
                for scheme, size in sizes.items()
            ]
            for name, sizes in self._sizes.items()
        }
        chosen = allocate(options, self._bytes)
        return {name: list(self._sizes[name])[index] for name, index in chosen.items()}


def _sizes(shape: tuple[int, ...]) -> dict[BlockScheme, int]:
    """A matrix's bytes in each scheme that it can have."""
    blocks = [size for size in BLOCK_SIZES if shape[1] % size == 0]
    schemes = [*(BlockScheme(4, size) for size in blocks), widest_scheme(shape[1])]
    return {scheme: stored_bytes(shape, scheme) for scheme in schemes}


@cache
def _error(scheme: BlockScheme) -> float:
    """The squared error on normal values, which rotated weights are close to. KL follows it."""
    sample = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    rounded = quantize_gptq(sample, factor(np.eye(256, dtype=np.float32)), scheme)
    return float(np.mean((rounded.values() - rotate(sample)) ** 2))


def overhead_bytes(
    architecture: Architecture, weights: Shapes, provider: Provider, int8_cache: bool
) -> int:
    """An int4 artifact's bytes besides its layers' matrices and its tokenizer.

    It is an upper bound, within a few hundred kilobytes.
    """
    float_type = ir.DataType.FLOAT16 if is_half("int4", provider) else ir.DataType.FLOAT
    shapes = table_shapes(architecture)
    shapes |= {name: shape for name, shape in weights.items() if len(shape) != 2}
    if int8_cache:
        for layer, mixer in architecture.attentions.items():
            sizes = mixer.qkv_sizes
            shapes |= zip(cache_scale_names(layer), [(sum(sizes),), sizes[:1]], strict=True)
    index = WeightIndex({}, {name: _tensor(name, float_type, *s) for name, s in shapes.items()})
    small = list(index.tensors.values())
    total = _CONFIG_BYTES + _BYTES_PER_ID * len(architecture.masked_token_ids)

    for name, shape in weights.items():
        if len(shape) != 2:
            continue
        scheme = choose_scheme(name, shape[1], "int4")
        if not isinstance(scheme, BlockScheme):
            small.append(_tensor(name, ir.DataType.FLOAT, *shape))
            index.matrices[name] = FloatMatrix(small[-1])
            continue
        matrix = _matrix(name, scheme, *shape)
        if is_stack(name):
            index.experts[name] = ExpertMatrices(expert_count(architecture, name), matrix)
        else:
            index.matrices[name] = matrix
        small += [matrix.balance] if matrix.balance else []
        total += 4 * ALIGNMENT + (stored_bytes(shape, scheme) if is_token_table(name) else 0)
    total += sum(
        ALIGNMENT + math.prod(tensor.shape) * tensor.dtype.bitwidth // 8 for tensor in small
    )

    graphs = build_graphs(architecture, index, provider).values()
    return total + sum(ir.to_proto(graph).ByteSize() for graph in graphs)


def _matrix(name: str, scheme: BlockScheme, outputs: int, inputs: int) -> BlockMatrix:
    bits, size = scheme
    blocks, byte = inputs // size, ir.DataType.UINT8
    balance = _tensor(f"{name}.balance", ir.DataType.FLOAT16, inputs)
    return BlockMatrix(
        bits,
        size,
        codes=_tensor(name, byte, outputs, blocks, size * bits // 8),
        zeros=_tensor(f"{name}.zeros", byte, outputs, -(-blocks * bits // 8)),
        scales=_tensor(f"{name}.scales", byte, outputs, blocks),
        units=_tensor(f"{name}.units", ir.DataType.FLOAT, outputs, 1),
        balance=None if is_token_table(name) else balance,
    )


def _tensor(name: str, dtype: ir.DataType, *shape: int) -> StoredTensor:
    return StoredTensor(name, dtype, shape, offset=_FAR, length=_FAR)

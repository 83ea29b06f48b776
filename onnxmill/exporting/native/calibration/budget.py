"""`max_size`: which scheme each matrix gets, so that the whole artifact fits."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np

from onnxmill.artifact import Provider
from onnxmill.errors import BadInputError
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.overhead import overhead_bytes
from onnxmill.exporting.native.schemes import BLOCK_SIZES, stored_bytes
from onnxmill.families.architecture import Architecture
from onnxmill.families.weights import Shapes
from onnxmill.graph.stages import stages
from onnxmill.quantize.allocation import Option, allocate
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.quantize.gptq import factor, quantize_gptq
from onnxmill.quantize.rotation import rotate


def least_size(
    architecture: Architecture, shapes: Shapes, provider: Provider, int8_cache: bool
) -> int:
    """The bytes of the smallest int4 artifact, less its tokenizer."""
    overhead = overhead_bytes(architecture, shapes, provider, int8_cache)
    matrices = (shapes[name] for stage in stages(architecture) for name in stage.matrices)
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
    schemes = [*(BlockScheme(4, size) for size in blocks), BlockScheme(8, max(blocks))]
    return {scheme: stored_bytes(shape, scheme) for scheme in schemes}


@cache
def _error(scheme: BlockScheme) -> float:
    """The squared error on normal values, which rotated weights are close to. KL follows it."""
    sample = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    rounded = quantize_gptq(sample, factor(np.eye(256, dtype=np.float32)), scheme)
    return float(np.mean((rounded.values() - rotate(sample)) ** 2))

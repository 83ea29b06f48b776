"""`max_size`: which scheme each matrix gets, so that the whole artifact fits."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np

from onnxmill.build.native import Exported
from onnxmill.build.schemes import BLOCK_SIZES, stored_bytes
from onnxmill.errors import BadInputError
from onnxmill.quantize.allocation import Option, allocate
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.quantize.gptq import factor, quantize_gptq
from onnxmill.quantize.rotation import rotate


class Budget:
    def __init__(
        self, exported: Exported, usual: Mapping[str, BlockScheme], size: int, overhead: int
    ) -> None:
        """`usual` has the layers' matrices, and `overhead` the bytes of all else. Refuses a size
        that they cannot be brought to."""
        self._usual = usual
        self._sizes = {
            name: {scheme: stored_bytes(shape, scheme) for scheme in _schemes(shape[1])}
            for name in usual
            for shape in [exported.weights[name].shape]
        }
        self._bytes = size - overhead
        lacking = sum(min(sizes.values()) for sizes in self._sizes.values()) - self._bytes
        if lacking > 0:
            raise BadInputError(
                f"This model does not fit in {size:,} bytes at int4. The smallest possible "
                f"max_size is {math.ceil((size + lacking) / 1e5) / 10:.1f}MB."
            )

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


def _schemes(width: int) -> list[BlockScheme]:
    sizes = [size for size in BLOCK_SIZES if width % size == 0]
    return [*(BlockScheme(4, size) for size in sizes), BlockScheme(8, max(sizes))]


@cache
def _error(scheme: BlockScheme) -> float:
    """The squared error on normal values, which rotated weights are close to. KL follows it."""
    sample = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    rounded = quantize_gptq(sample, factor(np.eye(256, dtype=np.float32)), scheme)
    return float(np.mean((rounded.values() - rotate(sample)) ** 2))

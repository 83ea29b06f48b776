"""The size of a cache page, and where each layer lies in it. c/micro/cache.h has the rest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from onnxmill.artifact import ModelSpec

PAGE_TOKENS = 16
_LANES = 16
_CACHE_LINE = 64


def whole_vectors(count: int) -> int:
    return count + -count % _LANES


@dataclass(frozen=True)
class PageLayout:
    kv_shapes: Mapping[int, tuple[int, int]]  # as in `ModelSpec`
    int8: bool

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        return cls(spec.kv_shapes, spec.kv_type == "int8")

    @property
    def page_bytes(self) -> int:
        # With an even count, one head's pages would compete for a few sets of the CPU's cache.
        unit = math.gcd(*(self._head_bytes(size) for _, size in self.kv_shapes.values()))
        unit = unit or _CACHE_LINE  # No layer attends.
        return (sum(map(self._layer_bytes, self.kv_shapes)) // unit | 1) * unit

    def offset(self, layer: int) -> int:
        return sum(self._layer_bytes(other) for other in self.kv_shapes if other < layer)

    def _layer_bytes(self, layer: int) -> int:
        heads, size = self.kv_shapes[layer]
        return heads * self._head_bytes(size)

    def _head_bytes(self, size: int) -> int:
        padded_size = whole_vectors(size)
        return 2 * PAGE_TOKENS * (padded_size + 4 if self.int8 else 4 * padded_size)  # 4: a step

"""The size of a cache page, and where each layer lies in it. c/micro/cache.h has the rest."""

from dataclasses import dataclass
from typing import Self

from onnxmill.artifact import ModelSpec

PAGE_TOKENS = 16
_LANES = 16


def whole_vectors(count: int) -> int:
    return count + -count % _LANES


@dataclass(frozen=True)
class PageLayout:
    layers: int
    kv_heads: int
    head_size: int
    int8: bool

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        return cls(spec.layers, spec.kv_heads, spec.head_size, spec.kv_type == "int8")

    @property
    def page_bytes(self) -> int:
        # With an even count, one head's pages would compete for a few sets of the CPU's cache.
        return (self.layers * self.kv_heads | 1) * self._head_bytes

    def offset(self, layer: int) -> int:
        return layer * self.kv_heads * self._head_bytes

    @property
    def _head_bytes(self) -> int:
        padded_size = whole_vectors(self.head_size)
        return 2 * PAGE_TOKENS * (padded_size + 4 if self.int8 else 4 * padded_size)  # 4: a step

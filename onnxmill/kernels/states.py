"""The size of a row's slot of states, and where each lies in it. c/micro/states.h has the rest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from onnxmill.kernels.pages import whole_vectors


@dataclass(frozen=True)
class StateLayout:
    shapes: Mapping[str, tuple[int, ...]]  # as `ModelSpec.state_shapes`

    @property
    def floats(self) -> int:
        return sum(map(self._floats, self.shapes))

    def offset(self, name: str) -> int:
        return sum(map(self._floats, takewhile(lambda other: other != name, self.shapes)))

    def _floats(self, name: str) -> int:
        if name.endswith(".recurrent"):
            heads, key_size, value_size = self.shapes[name]
            return heads * whole_vectors(value_size) * key_size
        return whole_vectors(math.prod(self.shapes[name]))

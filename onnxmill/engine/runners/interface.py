"""The seam between scheduling and tensors: only a runner knows graphs and the cache's layout."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]


class Slot(NamedTuple):
    """The place of one row's keys and values."""

    pool: int
    row: int


class Chunk(NamedTuple):
    """Prompt tokens to cache after the slot's first `past`. The last `scored` (or 0) get logits."""

    slot: Slot
    tokens: Sequence[int]
    past: int
    scored: int
    long_rope: bool


class Runner(Protocol):
    """Built as `Runner(folder: Path, spec: ModelSpec, options: onnxruntime.SessionOptions)`.

    It keeps no lengths: each call says how many of a slot's tokens count, and overwrites what
    follows them. Returned logits are valid until the next call on the same pool.
    """

    def open_pool(self, slots: int, capacity: int) -> int:
        """Make room for `slots` rows of up to `capacity` tokens, and return the pool's number."""

    def release_pool(self, pool: int) -> None:
        """Give back the pool's memory."""

    def prefill(self, chunks: Sequence[Chunk]) -> Logits:
        """Returns [all scored positions, vocab]. There is one chunk, or if the limits say that the
        runner packs, several of one pool."""

    def decode(
        self, pool: int, tokens: Sequence[int], past: Sequence[int], long_rope: Sequence[bool]
    ) -> Logits:
        """Add one token to each of the pool's first `len(tokens)` rows. Returns [rows, vocab]."""

    def copy_prefix(self, source: Slot, target: Slot, length: int) -> None:
        """Copy the first `length` cached tokens. The slots may be in different pools."""

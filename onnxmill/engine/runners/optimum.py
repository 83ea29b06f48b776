"""Runs `optimum.onnx`, whose cache grows by concatenation."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import OPTIMUM_GRAPH, ModelSpec
from onnxmill.engine.runners.interface import Chunk, Logits
from onnxmill.engine.runners.snapshots import State

_NARROWEST = 32

_Cache: TypeAlias = NDArray[np.float32]  # [2 * layers, slots, kv_heads, capacity, head_size]


class OptimumGraph:
    packs_prompts = False
    seams: tuple[int, ...] = ()

    def __init__(self, folder: Path, spec: ModelSpec, options: ort.SessionOptions) -> None:
        self._spec = spec
        self._session = ort.InferenceSession(
            folder / OPTIMUM_GRAPH, options, providers=["CPUExecutionProvider"]
        )
        self._inputs = {graph_input.name for graph_input in self._session.get_inputs()}
        self._cache_names = [f"{n}.{kind}" for n in range(spec.layers) for kind in ("key", "value")]
        self.shares_prefixes = spec.batchable

    def allocate(self, slots: int, capacity: int) -> _Cache:
        shape = (len(self._cache_names), slots, self._spec.kv_heads, capacity, self._spec.head_size)
        return np.zeros(shape, np.float32)

    def prefill(self, cache: _Cache, chunks: Sequence[Chunk], slots: Sequence[int]) -> Logits:
        [chunk], [slot] = chunks, slots
        logits = self._run(cache, {slot: chunk}, width=chunk.past)
        return logits[0, len(chunk.tokens) - chunk.scored :]

    def decode(self, cache: _Cache, chunks: Sequence[Chunk], first: int = 0) -> Logits:
        by_width: defaultdict[int, dict[int, Chunk]] = defaultdict(dict)
        for slot, chunk in enumerate(chunks, first):
            by_width[self._padded(chunk.past)][slot] = chunk
        logits = np.empty((len(chunks), self._spec.vocab_size), np.float32)
        for width, by_slot in by_width.items():
            logits[[slot - first for slot in by_slot]] = self._run(cache, by_slot, width)[:, 0]
        return logits

    def copy(self, source: tuple[_Cache, int], target: tuple[_Cache, int], length: int) -> None:
        (old, old_slot), (new, new_slot) = source, target
        new[:, new_slot, :, :length] = old[:, old_slot, :, :length]

    def state(self, cache: _Cache, slot: int) -> State:
        return []

    def _padded(self, length: int) -> int:
        """The next power of two. Padding changes the order of sums, which int8 rounding would
        amplify, so it must depend on the row alone and not on its longest neighbour."""
        return min(max(_NARROWEST, 1 << (length - 1).bit_length()), self._spec.context_length - 1)

    def _run(self, cache: _Cache, by_slot: dict[int, Chunk], width: int) -> Logits:
        """One call, with each row's cache padded on the left to `width`. Gives [rows, new, vocab].

        Padding on the left keeps the distances that sliding windows and ALiBi go by.
        """
        input_ids = np.array([chunk.tokens for chunk in by_slot.values()], np.int64)
        rows, new = input_ids.shape
        padded = self.allocate(rows, width)
        for index, (slot, chunk) in enumerate(by_slot.items()):
            padded[:, index, :, width - chunk.past :] = cache[:, slot, :, : chunk.past]

        lengths = np.array([[chunk.past] for chunk in by_slot.values()], np.int64)
        feeds = {
            "input_ids": input_ids,
            "attention_mask": (np.arange(width + new) >= width - lengths).astype(np.int64),
            "position_ids": lengths + np.arange(new),
            **{f"past_key_values.{name}": padded[i] for i, name in enumerate(self._cache_names)},
        }
        logits: Logits
        logits, *presents = self._session.run(
            ["logits", *(f"present.{name}" for name in self._cache_names)],
            {name: array for name, array in feeds.items() if name in self._inputs},
        )

        added = np.stack([present[:, :, -new:] for present in presents])
        for index, (slot, chunk) in enumerate(by_slot.items()):
            cache[:, slot, :, chunk.past : chunk.past + new] = added[:, index]
        return logits

"""Runs `optimum.onnx`, whose cache grows by concatenation, behind the engine's `Runner` seam."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import OPTIMUM_GRAPH, ModelSpec
from onnxmill.engine.runners.interface import Chunk, Logits, Slot

_NARROWEST = 32


class OptimumRunner:
    def __init__(self, folder: Path, spec: ModelSpec, options: ort.SessionOptions) -> None:
        self._spec = spec
        self._session = ort.InferenceSession(
            folder / OPTIMUM_GRAPH, options, providers=["CPUExecutionProvider"]
        )
        self._inputs = {graph_input.name for graph_input in self._session.get_inputs()}
        self._caches = [f"{n}.{kind}" for n in range(spec.layers) for kind in ("key", "value")]
        # Each is [caches, slots, kv_heads, capacity, head_size].
        self._pools: dict[int, NDArray[np.float32]] = {}
        self._numbers = itertools.count()

    def open_pool(self, slots: int, capacity: int) -> int:
        number = next(self._numbers)
        shape = (len(self._caches), slots, self._spec.kv_heads, capacity, self._spec.head_size)
        self._pools[number] = np.zeros(shape, np.float32)
        return number

    def release_pool(self, pool: int) -> None:
        del self._pools[pool]

    def prefill(self, chunks: Sequence[Chunk]) -> Logits:
        [(slot, tokens, past, scored, _)] = chunks
        logits = self._run(slot.pool, [slot.row], np.array([tokens]), [past], width=past)
        return logits[0, len(tokens) - scored :]

    def decode(
        self, pool: int, tokens: Sequence[int], past: Sequence[int], long_rope: Sequence[bool]
    ) -> Logits:
        by_width = defaultdict(list)
        for row, length in enumerate(past):
            by_width[self._padded(length)].append(row)
        logits = np.empty((len(tokens), self._spec.vocab_size), np.float32)
        for width, rows in by_width.items():
            input_ids = np.array([[tokens[row]] for row in rows])
            logits[rows] = self._run(pool, rows, input_ids, [past[r] for r in rows], width)[:, 0]
        return logits

    def copy_prefix(self, source: Slot, target: Slot, length: int) -> None:
        prefix = self._pools[source.pool][:, source.row, :, :length]
        self._pools[target.pool][:, target.row, :, :length] = prefix

    def _padded(self, length: int) -> int:
        """The next power of two. Padding changes the order of sums, which int8 rounding would
        amplify, so it must depend on the row alone and not on its longest neighbour."""
        return min(max(_NARROWEST, 1 << (length - 1).bit_length()), self._spec.context_length - 1)

    def _run(
        self,
        pool: int,
        rows: list[int],
        input_ids: NDArray[np.int64],  # [rows, new]
        past: list[int],
        width: int,
    ) -> Logits:
        """One call, with each row's cache padded on the left to `width`. Gives [rows, new, vocab].

        Padding on the left keeps the distances that sliding windows and ALiBi go by.
        """
        stored, spec, new = self._pools[pool], self._spec, input_ids.shape[1]
        shape = (len(self._caches), len(rows), spec.kv_heads, width, spec.head_size)
        padded = np.zeros(shape, np.float32)
        for index, (row, length) in enumerate(zip(rows, past, strict=True)):
            padded[:, index, :, width - length :] = stored[:, row, :, :length]

        lengths = np.array(past, np.int64)[:, None]
        feeds = {
            "input_ids": input_ids,
            "attention_mask": (np.arange(width + new) >= width - lengths).astype(np.int64),
            "position_ids": lengths + np.arange(new),
            **{f"past_key_values.{name}": padded[i] for i, name in enumerate(self._caches)},
        }
        logits: Logits
        logits, *presents = self._session.run(
            ["logits", *(f"present.{name}" for name in self._caches)],
            {name: array for name, array in feeds.items() if name in self._inputs},
        )

        added = np.stack([present[:, :, -new:] for present in presents])
        for index, (row, length) in enumerate(zip(rows, past, strict=True)):
            stored[:, row, :, length : length + new] = added[:, index]
        return logits

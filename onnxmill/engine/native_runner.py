"""Runs `engine.onnx`, with each pool's keys and values bound in place."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import ENGINE_GRAPH, ModelSpec
from onnxmill.engine.runner import Logits, Slot


@dataclass
class _Pool:
    # By "layer.key" and "layer.value": [slots, kv_heads, capacity, head_size]
    caches: dict[str, NDArray[Any]]
    logits: Logits  # [slots, vocab]
    # By (first slot, rows). Binding every layer anew would cost a millisecond a call.
    bindings: dict[tuple[int, int], ort.IOBinding] = field(default_factory=dict)


class NativeRunner:
    def __init__(self, folder: Path, spec: ModelSpec, options: ort.SessionOptions) -> None:
        self._spec = spec
        self._session = ort.InferenceSession(
            folder / ENGINE_GRAPH, options, providers=["CPUExecutionProvider"]
        )
        self._pools: dict[int, _Pool] = {}
        self._numbers = itertools.count()

    def open_pool(self, slots: int, capacity: int) -> int:
        spec, number = self._spec, next(self._numbers)
        shape = (slots, spec.kv_heads, capacity, spec.head_size)
        caches = {
            f"{layer}.{kind}": np.zeros(shape, spec.kv_type)
            for layer in range(spec.layers)
            for kind in ("key", "value")
        }
        self._pools[number] = _Pool(caches, np.empty((slots, spec.vocab_size), np.float32))
        return number

    def release_pool(self, pool: int) -> None:
        del self._pools[pool]

    def prefill(
        self, slot: Slot, tokens: Sequence[int], past: int, scored: int, long_rope: bool
    ) -> Logits:
        logits = np.empty((scored, self._spec.vocab_size), np.float32)
        self._run(slot, np.array([tokens], np.int64), [past], [long_rope], logits)
        return logits

    def decode(
        self, pool: int, tokens: Sequence[int], past: Sequence[int], long_rope: Sequence[bool]
    ) -> Logits:
        logits = self._pools[pool].logits[: len(tokens)]
        self._run(Slot(pool, 0), np.array(tokens, np.int64)[:, None], past, long_rope, logits)
        return logits

    def copy_prefix(self, source: Slot, target: Slot, length: int) -> None:
        sources = self._pools[source.pool].caches
        for name, cache in self._pools[target.pool].caches.items():
            cache[target.row, :, :length] = sources[name][source.row, :, :length]

    def _run(
        self,
        first: Slot,
        input_ids: NDArray[np.int64],  # [rows, new tokens]
        past: Sequence[int],
        long_rope: Sequence[bool],
        logits: Logits,  # filled for as many of the last positions as it has rows
    ) -> None:
        inputs: dict[str, NDArray[Any]] = {
            "input_ids": input_ids,
            "past_lengths": np.array(past, np.int32),
            "logit_indices": np.arange(input_ids.size - len(logits), input_ids.size),
        }
        if self._spec.rope_switch is not None:
            inputs["long_rope"] = np.array(long_rope, np.bool_)
        binding = self._binding(first, rows=len(input_ids))
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits", *_in_place(logits))
        self._session.run_with_iobinding(binding)

    def _binding(self, first: Slot, rows: int) -> ort.IOBinding:
        pool = self._pools[first.pool]
        binding = pool.bindings.get((first.row, rows))
        if binding is None:
            binding = pool.bindings[first.row, rows] = self._session.io_binding()
            for name, cache in pool.caches.items():
                memory = _in_place(cache[first.row : first.row + rows])
                binding.bind_input(f"past_key_values.{name}", *memory)
                binding.bind_output(f"present.{name}", *memory)
        return binding


def _in_place(array: NDArray[Any]) -> tuple[str, int, type, tuple[int, ...], int]:
    """The arguments that bind a contiguous array's own memory. The array must outlive their use."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data

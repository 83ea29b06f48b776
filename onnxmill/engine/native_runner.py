"""Runs `engine.onnx`, with each pool's keys and values bound in place.

ONNX Runtime's attention changes its order of summation in two corners, where a row's bits would
then depend on its chunks, neighbours or threads. Filler keeps real tokens out of both:
- A chunk's queries go in blocks, and a last block of one query gets another kernel. So each chunk
  ends with a filler token.
- A decoding call with fewer heads in all than threads splits each head's keys between threads. So
  a call with few rows starts with filler rows, which have spare slots ahead of the pool's own.
"""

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
    # By "layer.key" and "layer.value": [spare + slots, kv_heads, capacity + 1, head_size]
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
        self._spare = (options.intra_op_num_threads - 1) // spec.heads
        self._pools: dict[int, _Pool] = {}
        self._numbers = itertools.count()

    def open_pool(self, slots: int, capacity: int) -> int:
        spec, number = self._spec, next(self._numbers)
        shape = (self._spare + slots, spec.kv_heads, capacity + 1, spec.head_size)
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
        pool, end = self._pools[slot.pool], len(tokens)
        # No answer follows a prompt that fills the context, and RoPE's tables end there.
        filler = [0] if past + end < self._spec.context_length else []
        inputs = self._inputs([[*tokens, *filler]], [past], [long_rope], range(end - scored, end))
        logits = np.empty((scored, self._spec.vocab_size), np.float32)
        self._run(self._binding(pool, self._spare + slot.row, 1), inputs, logits)
        return logits

    def decode(
        self, pool: int, tokens: Sequence[int], past: Sequence[int], long_rope: Sequence[bool]
    ) -> Logits:
        filler = [0] * max(self._spare + 1 - len(tokens), 0)
        input_ids = [[token] for token in (*filler, *tokens)]
        wanted = range(len(filler), len(input_ids))
        inputs = self._inputs(input_ids, [*filler, *past], [*filler, *long_rope], wanted)
        binding = self._binding(self._pools[pool], self._spare - len(filler), len(input_ids))
        logits = self._pools[pool].logits[: len(tokens)]
        self._run(binding, inputs, logits)
        return logits

    def copy_prefix(self, source: Slot, target: Slot, length: int) -> None:
        sources, spare = self._pools[source.pool].caches, self._spare
        for name, cache in self._pools[target.pool].caches.items():
            cache[spare + target.row, :, :length] = sources[name][spare + source.row, :, :length]

    def _inputs(
        self,
        input_ids: list[list[int]],
        past: Sequence[int],
        long_rope: Sequence[int],
        wanted: range,
    ) -> dict[str, NDArray[Any]]:
        inputs: dict[str, NDArray[Any]] = {
            "input_ids": np.array(input_ids, np.int64),
            "past_lengths": np.array(past, np.int32),
            "logit_indices": np.array(wanted, np.int64),
        }
        if self._spec.rope_switch is not None:
            inputs["long_rope"] = np.array(long_rope, np.bool_)
        return inputs

    def _run(self, binding: ort.IOBinding, inputs: dict[str, NDArray[Any]], logits: Logits) -> None:
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits", *_in_place(logits))
        self._session.run_with_iobinding(binding)

    def _binding(self, pool: _Pool, first: int, rows: int) -> ort.IOBinding:
        binding = pool.bindings.get((first, rows))
        if binding is None:
            binding = pool.bindings[first, rows] = self._session.io_binding()
            for name, cache in pool.caches.items():
                memory = _in_place(cache[first : first + rows])
                binding.bind_input(f"past_key_values.{name}", *memory)
                binding.bind_output(f"present.{name}", *memory)
        return binding


def _in_place(array: NDArray[Any]) -> tuple[str, int, type, tuple[int, ...], int]:
    """The arguments that bind a contiguous array's own memory. The array must outlive their use."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data

"""Runs `engine.onnx`, with each pool's keys and values bound in place."""

import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import ENGINE_GRAPH, ModelSpec
from onnxmill.engine.runners.interface import Chunk, Logits, Slot

_NO_TILING = "ORT_GQA_DISABLE_FLASH_ATTENTION"
_ENVIRONMENT = threading.Lock()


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
        self._session = _open_untiled(folder / ENGINE_GRAPH, options)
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

    def prefill(self, chunks: Sequence[Chunk]) -> Logits:
        [(slot, tokens, past, scored, long_rope)] = chunks
        pool, end = self._pools[slot.pool], len(tokens)
        inputs = self._inputs([list(tokens)], [past], [long_rope], range(end - scored, end))
        logits = np.empty((scored, self._spec.vocab_size), np.float32)
        self._run(self._binding(pool, slot.row, 1), inputs, logits)
        return logits

    def decode(
        self, pool: int, tokens: Sequence[int], past: Sequence[int], long_rope: Sequence[bool]
    ) -> Logits:
        inputs = self._inputs([[token] for token in tokens], past, long_rope, range(len(tokens)))
        binding = self._binding(self._pools[pool], 0, len(tokens))
        logits = self._pools[pool].logits[: len(tokens)]
        self._run(binding, inputs, logits)
        return logits

    def copy_prefix(self, source: Slot, target: Slot, length: int) -> None:
        sources = self._pools[source.pool].caches
        for name, cache in self._pools[target.pool].caches.items():
            cache[target.row, :, :length] = sources[name][source.row, :, :length]

    def _inputs(
        self,
        input_ids: list[list[int]],
        past: Sequence[int],
        long_rope: Sequence[bool],
        wanted: Sequence[int],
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


class PackingRunner(NativeRunner):
    """For the graph with an int8 cache, which takes each token as a row, with its slot."""

    def prefill(self, chunks: Sequence[Chunk]) -> Logits:
        pool, sizes = self._pools[chunks[0].slot.pool], [len(chunk.tokens) for chunk in chunks]
        ends = list(itertools.accumulate(sizes))
        wanted = [
            i for c, end in zip(chunks, ends, strict=True) for i in range(end - c.scored, end)
        ]
        inputs = self._inputs(
            [[token] for chunk in chunks for token in chunk.tokens],
            [chunk.past + offset for chunk in chunks for offset in range(len(chunk.tokens))],
            [chunk.long_rope for chunk in chunks for _ in chunk.tokens],
            wanted,
        )
        inputs["slots"] = np.repeat(np.array([c.slot.row for c in chunks], np.int64), sizes)
        inputs["chunks"] = np.array(list(itertools.pairwise([0, *ends])), np.int64)
        logits = np.empty((len(wanted), self._spec.vocab_size), np.float32)
        self._run(self._binding(pool, 0, len(pool.logits)), inputs, logits)
        return logits

    def _run(self, binding: ort.IOBinding, inputs: dict[str, NDArray[Any]], logits: Logits) -> None:
        rows = np.arange(len(inputs["input_ids"]), dtype=np.int64)
        decoding = {"slots": rows, "chunks": np.empty((0, 2), np.int64)}
        super()._run(binding, decoding | inputs, logits)


def _open_untiled(graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    """A session without the tiled attention kernel, which only this variable turns off.

    That kernel is slower on a chunk, and its order of summation depends on the chunk's length and
    on the thread count, so a row's bits would depend on its batch.
    """
    with _ENVIRONMENT:
        before, os.environ[_NO_TILING] = os.environ.get(_NO_TILING), "1"
        try:
            return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        finally:
            if before is None:
                del os.environ[_NO_TILING]
            else:
                os.environ[_NO_TILING] = before


def _in_place(array: NDArray[Any]) -> tuple[str, int, type, tuple[int, ...], int]:
    """The arguments that bind a contiguous array's own memory. The array must outlive their use."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data

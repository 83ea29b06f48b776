"""Runs `engine.onnx` on ONNX Runtime's own operators, with the cache bound in place."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray

from onnxmill.artifact import ENGINE_GRAPH, ModelSpec
from onnxmill.engine.runners.interface import Chunk, Logits
from onnxmill.engine.runners.snapshots import State

_NO_TILING = "ORT_GQA_DISABLE_FLASH_ATTENTION"
_ENVIRONMENT = threading.Lock()
# ONNX Runtime sums a query's product with a key in runs of 128 dimensions, but in longer runs when
# a call has few keys. By the number of keys up to which it does: the run that it uses with more.
_RUNS = {64: 128, 32: 256, 16: 512}
# Not every graph has the last three.
_INPUT_TYPES = {
    "input_ids": np.int64,
    "past_lengths": np.int32,
    "logit_indices": np.int64,
    "long_rope": np.bool_,
    "slots": np.int64,
    "chunks": np.int64,
}


@dataclass
class _Cache:
    # By "layer.key" and "layer.value": [slots, kv_heads, capacity, head_size]
    arrays: dict[str, NDArray[Any]]
    states: dict[str, NDArray[np.float32]]  # As `ModelSpec.state_shapes`: [slots, ...]
    logits: Logits  # [slots, vocab]
    # By the slots that they cover. Binding every layer anew would cost a millisecond a call.
    bindings: dict[range, ort.IOBinding] = field(default_factory=dict)


class StockGraph:
    def __init__(self, folder: Path, spec: ModelSpec, options: ort.SessionOptions) -> None:
        self._spec = spec
        self._session = _open_untiled(folder / ENGINE_GRAPH, options)
        self._inputs = {graph_input.name for graph_input in self._session.get_inputs()}
        self.packs_prompts = "chunks" in self._inputs
        self.shares_prefixes = spec.batchable
        self.seams = tuple(keys for keys, run in _RUNS.items() if spec.head_size > run)

    def allocate(self, slots: int, capacity: int) -> _Cache:
        spec = self._spec
        arrays = {
            f"{layer}.{kind}": np.zeros((slots, heads, capacity, size), spec.kv_type)
            for layer, (heads, size) in spec.kv_shapes.items()
            for kind in ("key", "value")
        }
        states = {
            name: np.zeros((slots, *shape), np.float32) for name, shape in spec.state_shapes.items()
        }
        return _Cache(arrays, states, np.empty((slots, spec.vocab_size), np.float32))

    def prefill(self, cache: _Cache, chunks: Sequence[Chunk], slots: Sequence[int]) -> Logits:
        sizes = [len(chunk.tokens) for chunk in chunks]
        ends = list(accumulate(sizes))
        wanted = [
            i for c, end in zip(chunks, ends, strict=True) for i in range(end - c.scored, end)
        ]
        if self.packs_prompts:  # Such a graph takes each token as a row, with its slot.
            bound = range(len(cache.logits))
            inputs: dict[str, ArrayLike] = {
                "input_ids": [[token] for chunk in chunks for token in chunk.tokens],
                "past_lengths": [c.past + i for c in chunks for i in range(len(c.tokens))],
                "long_rope": np.repeat([chunk.row.long_rope for chunk in chunks], sizes),
                "slots": np.repeat(slots, sizes),
                "chunks": list(pairwise([0, *ends])),
            }
        else:
            [slot] = slots
            bound, inputs = range(slot, slot + 1), _as_rows(chunks)
            if not chunks[0].past:
                for part in self.state(cache, slot):
                    part.fill(0)
        logits = np.empty((len(wanted), self._spec.vocab_size), np.float32)
        return self._run(self._binding(cache, bound), inputs | {"logit_indices": wanted}, logits)

    def decode(self, cache: _Cache, chunks: Sequence[Chunk], first: int = 0) -> Logits:
        rows, bound = range(len(chunks)), range(first, first + len(chunks))
        inputs = _as_rows(chunks)
        inputs |= {"logit_indices": rows, "slots": rows, "chunks": np.empty((0, 2))}
        return self._run(self._binding(cache, bound), inputs, cache.logits[first : bound.stop])

    def copy(self, source: tuple[_Cache, int], target: tuple[_Cache, int], length: int) -> None:
        (old, old_slot), (new, new_slot) = source, target
        for name, array in new.arrays.items():
            array[new_slot, :, :length] = old.arrays[name][old_slot, :, :length]

    def state(self, cache: _Cache, slot: int) -> State:
        return [array[slot] for array in cache.states.values()]

    def _run(self, binding: ort.IOBinding, inputs: dict[str, ArrayLike], logits: Logits) -> Logits:
        names = self._inputs & inputs.keys()
        arrays: dict[str, NDArray[Any]] = {
            name: np.asarray(inputs[name], _INPUT_TYPES[name]) for name in names
        }
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits", *_in_place(logits))
        self._session.run_with_iobinding(binding)
        return logits

    def _binding(self, cache: _Cache, slots: range) -> ort.IOBinding:
        binding = cache.bindings.get(slots)
        if binding is None:
            binding = cache.bindings[slots] = self._session.io_binding()
            for past, present, arrays in (
                ("past_key_values", "present", cache.arrays),
                ("past_state", "present_state", cache.states),
            ):
                for name, array in arrays.items():
                    memory = _in_place(array[slots.start : slots.stop])
                    binding.bind_input(f"{past}.{name}", *memory)
                    binding.bind_output(f"{present}.{name}", *memory)
        return binding


def _as_rows(chunks: Sequence[Chunk]) -> dict[str, ArrayLike]:
    return {
        "input_ids": [chunk.tokens for chunk in chunks],
        "past_lengths": [chunk.past for chunk in chunks],
        "long_rope": [chunk.row.long_rope for chunk in chunks],
    }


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

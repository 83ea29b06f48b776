"""Runs `model.onnx` and `logits.onnx` in plain ONNX Runtime, the way their users would."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import GENAI_CONFIG, GENAI_GRAPH, LOGITS_GRAPH, ModelSpec
from onnxmill.engine.limits import choose_threads
from onnxmill.gate.traces import TEXT, Case, Trace, append_logits
from onnxmill.progress import Progress

# model.onnx returns logits for every prompt position, so this bounds a call's memory.
_BATCH_TOKENS = 2048


def run_logits_graph(
    artifact: Path, cases: list[Case], out: Path, progress: Progress
) -> list[Trace]:
    """One call, since each dequantizes every weight. Rows are padded left and right in turn."""
    progress(f"Checking {LOGITS_GRAPH}", 0, 1)
    rows = [case.tokens for case in cases]
    if len(rows) == 1:
        cases, rows = cases * 2, rows * 2
    width = max(map(len, rows)) + 1
    starts = [0 if index % 2 else width - len(row) for index, row in enumerate(rows)]
    input_ids, mask = _pad(rows, starts, width)
    [logits] = open_session(artifact / LOGITS_GRAPH, {}).run(
        ["logits"], {"input_ids": input_ids, "attention_mask": mask}
    )

    traces = []
    for index, (case, row, start) in enumerate(zip(cases, rows, starts, strict=True)):
        name = f"{case.name}, padded {'left' if start else 'right'}"
        trace = Trace(name, case.kind, row, len(case.prompt) - 1, out / f"{index}.f32")
        append_logits(trace.file, logits[index, start + trace.first : start + len(row)])
        traces.append(trace)
    progress(f"Checking {LOGITS_GRAPH}", 1, 1)
    return traces


def run_genai_graph(
    artifact: Path, cases: list[Case], out: Path, progress: Progress
) -> list[Trace]:
    spec = ModelSpec.read(artifact)
    session = open_session(artifact / GENAI_GRAPH, genai_entries(artifact))
    texts = [case for case in cases if case.kind == TEXT]
    cases = [case for case in cases if case.kind != TEXT]
    total = sum(case.new_tokens for case in cases)
    done = 0
    traces: list[Trace] = []
    for batch in _batches(cases, spec):
        rows = [list(case.prompt) for case in batch]
        files = [out / f"{len(traces) + index}.f32" for index in range(len(batch))]
        steps = batch[0].new_tokens
        capacity = max(map(len, rows)) + steps
        for step in range(steps):
            # At the RoPE switch the whole cache goes stale, and onnxruntime-genai starts again.
            if step == 0 or len(rows[0]) - 1 == spec.rope_switch:
                cache = SharedCache(session, spec, len(rows), capacity)
                logits = cache.prefill(rows)
            else:
                logits = cache.decode([row[-1] for row in rows])
            for case, row, file, scores in zip(batch, rows, files, logits, strict=True):
                append_logits(file, scores)
                if step + 1 < steps:
                    row.append(case.script[step] if case.script else int(scores.argmax()))
            done += len(batch)
            progress(f"Checking {GENAI_GRAPH}", done, total)
        traces += [
            Trace(case.name, case.kind, row, len(case.prompt) - 1, file)
            for case, row, file in zip(batch, rows, files, strict=True)
        ]
    for case in texts:
        trace = case.trace(out / f"{len(traces)}.f32")
        logits = SharedCache(session, spec, 1, len(case.tokens)).run_row(case.tokens)
        append_logits(trace.file, logits[0, trace.first :])
        traces.append(trace)
    return traces


def _batches(cases: list[Case], spec: ModelSpec) -> Iterator[list[Case]]:
    # GPU artifacts use SparseAttention, whose CPU kernel is wrong for all but the longest row.
    alone = not spec.batchable or (spec.sparse_window is not None and spec.provider != "cpu")
    for steps, alike in groupby(cases, key=lambda case: case.new_tokens):
        batch: list[Case] = []
        for case in alike:
            width = max(len(member.prompt) for member in [*batch, case])
            # The graph chooses one RoPE regime for the whole batch.
            switches = spec.rope_switch is not None and width + steps > spec.rope_switch
            if batch and (alone or switches or width * (len(batch) + 1) > _BATCH_TOKENS):
                yield batch
                batch = []
            batch.append(case)
        yield batch


class SharedCache:
    """onnxruntime-genai's calling convention: right padding, and past and present in one buffer.

    The session may also hold just a part of the graph, whose further inputs are in `feeds`.
    """

    def __init__(
        self,
        session: Any,
        spec: ModelSpec,
        rows: int,
        capacity: int,
        feeds: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        self._session, self._feeds = session, dict(feeds or {})
        self._binding = session.io_binding()
        self._inputs = {graph_input.name for graph_input in session.get_inputs()}
        self._output = session.get_outputs()[0].name
        self._mask = np.zeros((rows, 0), dtype=np.int64)
        self._buffers = []  # The binding does not keep them alive.
        self._binding.bind_output(self._output)
        for past, present, zeros in _memories(spec, rows, capacity):
            if past in self._inputs:
                buffer = ort.OrtValue.ortvalue_from_numpy(zeros)
                self._binding.bind_ortvalue_input(past, buffer)
                self._binding.bind_ortvalue_output(present, buffer)
                self._buffers.append(buffer)

    def run_row(self, tokens: list[int]) -> NDArray[np.floating]:
        """The graph's whole first output, for one row."""
        return self._run(*_pad([tokens], [0], len(tokens))).copy()

    def prefill(self, rows: list[list[int]]) -> NDArray[np.floating]:
        input_ids, mask = _pad(rows, [0] * len(rows), max(map(len, rows)))
        last: NDArray[np.intp] = mask.sum(axis=1) - 1
        return self._run(input_ids, mask)[np.arange(len(rows)), last]

    def decode(self, tokens: list[int]) -> NDArray[np.floating]:
        input_ids = np.array(tokens, dtype=np.int64)[:, None]
        return self._run(input_ids, np.ones_like(input_ids))[:, 0]

    def _run(self, input_ids: NDArray[np.int64], mask: NDArray[np.int64]) -> NDArray[np.floating]:
        self._mask = np.concatenate([self._mask, mask], axis=1)
        positions = (self._mask.cumsum(axis=1) - 1)[:, -mask.shape[1] :].copy()
        feeds = {"input_ids": input_ids, "attention_mask": self._mask, "position_ids": positions}
        feeds |= self._feeds
        for name in feeds.keys() & self._inputs:
            self._binding.bind_cpu_input(name, feeds[name])
        self._binding.bind_output(self._output)  # Afresh, since its shape changes.
        self._session.run_with_iobinding(self._binding)
        logits: NDArray[np.floating] = self._binding.get_outputs()[0].numpy()
        return logits  # [B, S, vocab]


def _memories(spec: ModelSpec, rows: int, capacity: int) -> Iterator[tuple[str, str, NDArray[Any]]]:
    """Each cache and state: its names as an input and as an output, and how it starts."""
    for layer, (heads, head_size) in spec.kv_shapes.items():
        for name in (f"{layer}.key", f"{layer}.value"):
            zeros = np.zeros((rows, heads, capacity, head_size), spec.float_type)
            yield f"past_key_values.{name}", f"present.{name}", zeros
    for name, shape in spec.state_shapes.items():
        yield f"past_state.{name}", f"present_state.{name}", np.zeros((rows, *shape), np.float32)


def _pad(
    rows: list[list[int]], starts: list[int], width: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    input_ids = np.zeros((len(rows), width), dtype=np.int64)
    mask = np.zeros_like(input_ids)
    for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
        input_ids[index, start : start + len(row)] = row
        mask[index, start : start + len(row)] = 1
    return input_ids, mask


def genai_entries(artifact: Path) -> dict[str, str]:
    """The session settings that onnxruntime-genai would take from the artifact, and no others."""
    decoder = json.loads((artifact / GENAI_CONFIG).read_bytes())["model"]["decoder"]
    stated = decoder.get("session_options", {})
    return {key: value for key, value in stated.items() if key.startswith("session.")}


def open_session(graph: Path | bytes, entries: dict[str, str]) -> Any:
    options = ort.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    options.intra_op_num_threads = choose_threads()
    return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

"""Measures each layer's own error, by running it alone on PyTorch's input to it.

An error that is carried down the residual stream would blame every later layer too. The parts are
cut out of `model.onnx` in memory, so they run the published bytes and kernels, one at a time.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.utils import Extractor

from onnxmill.artifact import GENAI_GRAPH, ModelSpec
from onnxmill.engine.runners.session import WEIGHTS_FOLDER
from onnxmill.gate.figures import LayerDeviation
from onnxmill.gate.passes import ReferencePlan
from onnxmill.gate.plain_graphs import SharedCache, genai_entries, open_session
from onnxmill.gate.traces import Trace
from onnxmill.progress import Progress

# The builder names nodes by scope, and the last node in one of these gives the residual stream.
_SCOPE = re.compile(r"(embedding|layers\.\d+)/")
_HEAD = "head"


def measure_layers(
    artifact: Path, rows: list[Trace], plan: ReferencePlan, progress: Progress
) -> list[LayerDeviation]:
    """The embedding, each layer and the head, once the plan's passes have run."""
    spec = ModelSpec.read(artifact)
    entries = genai_entries(artifact) | {WEIGHTS_FOLDER: str(artifact.absolute())}
    measured = []
    for depth, (name, source, graph) in enumerate(_parts(artifact, spec)):
        session = open_session(graph.SerializeToString(), entries)
        errors = []
        for row in rows:
            stream = plan.stream(row, spec.layers)  # [layers + 1, tokens, hidden]
            feeds = {source: stream[depth - 1].astype(spec.float_type)} if source else {}
            ours = SharedCache(session, spec, 1, len(row.tokens), feeds).run_row(row.tokens)
            if name == _HEAD:
                theirs = np.stack(list(plan.expected(row)))
                ours, theirs = (_centred(x, spec) for x in (ours[0, row.first :], theirs))
            else:
                theirs = stream[depth]
            errors.append(_relative_errors(ours, theirs))
        del session  # Before the next one is loaded.
        error = float(np.concatenate(errors).mean())
        measured.append(LayerDeviation(name=name, error=error if np.isfinite(error) else None))
        progress("Checking each layer", depth + 1, spec.layers + 2)
    return measured


def _parts(artifact: Path, spec: ModelSpec) -> Iterator[tuple[str, str | None, onnx.ModelProto]]:
    """Each part's name, the input that takes the residual stream, and its graph."""
    model = onnx.load(artifact / GENAI_GRAPH, load_external_data=False)
    ends = {
        scope[1].replace("layers.", "layer "): node.output[0]
        for node in model.graph.node
        if (scope := _SCOPE.match(node.name))
    }
    if len(ends) != spec.layers + 1:
        raise ValueError(f"the names in {GENAI_GRAPH} do not mark its {spec.layers} layers")
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(spec.float_type))
    model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(end, element, None) for end in ends.values()
    )

    extractor, source = Extractor(model), None
    for depth, (name, end) in enumerate([*ends.items(), (_HEAD, "logits")]):
        inputs, outputs = ["input_ids", "attention_mask", *filter(None, [source])], [end]
        if 0 < depth <= spec.layers:
            inputs += [f"past_key_values.{depth - 1}.{part}" for part in ("key", "value")]
            outputs += [f"present.{depth - 1}.{part}" for part in ("key", "value")]
        yield name, source, extractor.extract_model(inputs, outputs)
        source = end


def _centred(logits: NDArray[np.floating], spec: ModelSpec) -> NDArray[np.floating]:
    """A shift of all logits changes no answer, and would hide an error by its size."""
    live = np.delete(logits, np.array(spec.masked_token_ids, np.intp), axis=-1)
    with np.errstate(all="ignore"):
        centred: NDArray[np.floating] = live - live.mean(axis=-1, keepdims=True)
    return centred


def _relative_errors(
    ours: NDArray[np.floating], theirs: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Token by token, or the first token's massive activations would drown the others."""
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(theirs, axis=-1)
        errors: NDArray[np.floating] = np.linalg.norm(ours - theirs, axis=-1) / sizes
    # A padding token's embedding can be all zeros.
    return errors[np.flatnonzero(sizes)]

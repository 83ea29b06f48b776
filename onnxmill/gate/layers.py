"""Measures each layer's own error, by running it alone on PyTorch's input to it.

An error that is carried down the residual stream would blame every later layer too. The parts are
cut out of a graph in memory, so they run the published bytes and kernels, one at a time.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxmill.artifact import GENAI_GRAPH, LOGITS_GRAPH, ModelSpec
from onnxmill.engine.runners.session import WEIGHTS_FOLDER
from onnxmill.gate.figures import LayerDeviation
from onnxmill.gate.passes import ReferencePlan
from onnxmill.gate.plain_graphs import SharedCache, genai_entries, open_session
from onnxmill.gate.traces import Trace
from onnxmill.progress import Progress

# The builder names nodes by scope, and the last node in one of these gives the residual stream.
_SCOPE = re.compile(r"(embedding|layers\.\d+)/")
_HEAD = "head"


def layers_graph(spec: ModelSpec) -> str:
    """`model.onnx` multiplies as the engine does, but not every artifact has one."""
    return GENAI_GRAPH if GENAI_GRAPH in spec.graphs else LOGITS_GRAPH


def measure_layers(
    artifact: Path, rows: list[Trace], plan: ReferencePlan, progress: Progress
) -> list[LayerDeviation]:
    """The embedding, each layer and the head, once the plan's passes have run."""
    spec = ModelSpec.read(artifact)
    entries = genai_entries(artifact) if GENAI_GRAPH in spec.graphs else {}
    entries[WEIGHTS_FOLDER] = str(artifact.absolute())
    measured = []
    for depth, (name, sources, graph) in enumerate(_parts(artifact, spec)):
        session = open_session(graph.SerializeToString(), entries)
        errors = []
        for row in rows:
            stream = plan.stream(row, spec.layers)  # [layers + 1, tokens, hidden]
            feeds = {
                source: stream[at].astype(spec.float_type) for at, source in enumerate(sources)
            }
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


def _parts(artifact: Path, spec: ModelSpec) -> Iterator[tuple[str, list[str], onnx.ModelProto]]:
    """Each part's name, the residual stream's name at each depth before it, and its graph.

    A layer that reads another's keys and values makes them again, from that layer's input.
    """
    file = layers_graph(spec)
    model = onnx.load(artifact / file, load_external_data=False)
    ends = {
        scope[1].replace("layers.", "layer "): node.output[0]
        for node in model.graph.node
        if (scope := _SCOPE.match(node.name))
    }
    if len(ends) != spec.layers + 1:
        raise ValueError(f"the names in {file} do not mark its {spec.layers} layers")
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(spec.float_type))
    streams = [onnx.helper.make_tensor_value_info(end, element, None) for end in ends.values()]
    logits = next(output for output in model.graph.output if output.name == "logits")

    for depth, (name, end) in enumerate(zip([*ends, _HEAD], [*streams, logits], strict=True)):
        sources = streams[:depth]
        yield name, [source.name for source in sources], _cut(model, sources, end)


def _cut(
    model: onnx.ModelProto, sources: Collection[onnx.ValueInfoProto], end: onnx.ValueInfoProto
) -> onnx.ModelProto:
    """What computes `end` from the graph's inputs and the `sources`, and the caches that it fills.

    onnx's own Extractor does not see what the body of a Loop reads from around it.
    """
    graph, given = model.graph, {source.name for source in sources}
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output}
    needed, kept, pending = set(), set(), [end.name]
    while pending:
        needed.add(name := pending.pop())
        if name not in given and name in makers and makers[name] not in kept:
            kept.add(makers[name])
            pending += _reads(graph.node[makers[name]])
    nodes = [graph.node[at] for at in sorted(kept)]
    made = {name for node in nodes for name in node.output} - {end.name}
    part = onnx.helper.make_graph(
        nodes,
        graph.name,
        [one for one in (*graph.input, *sources) if one.name in needed],
        [end, *(one for one in graph.output if one.name in made)],
        [one for one in graph.initializer if one.name in needed],
    )
    return onnx.helper.make_model(
        part, ir_version=model.ir_version, opset_imports=model.opset_import
    )


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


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

"""The decoder in pieces, a graph each, for calibration to run one after another in float32."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxmill.families.architecture import Architecture
from onnxmill.graph.decoder import Decoder, LayerStep, Stream, layer_steps
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.linear import Products
from onnxmill.graph.plain_attention import PlainAttention
from onnxmill.graph.tape import Tape


def embedding_graph(architecture: Architecture, weights: WeightIndex) -> ir.Model:
    """`input_ids` to a stream."""
    decoder, input_ids = _decoder(architecture, weights), _rows("input_ids")
    return decoder.tape.model([input_ids], _outputs(decoder.tape, decoder.embed(input_ids)))


def step_graph(architecture: Architecture, weights: WeightIndex, step: LayerStep) -> ir.Model:
    """`hidden`, `x` and the `mask` that cuts their tokens into rows, to the next stream."""
    mask, stream = _rows("mask"), Stream(*map(_tokens, Stream._fields))
    decoder = _decoder(architecture, weights, mask)
    outputs = _outputs(decoder.tape, decoder.advance(step, stream))
    return decoder.tape.model([*stream, mask], outputs)


def layer_graph(architecture: Architecture, weights: WeightIndex, layer: int) -> ir.Model:
    """As `step_graph` for a whole layer, and then Q, K and V side by side, before RoPE."""
    mask, first = _rows("mask"), Stream(*map(_tokens, Stream._fields))
    stream, seen = first, list[ir.Value]()
    decoder = _decoder(architecture, weights, mask, seen.append)
    for step in layer_steps(architecture):
        if step.layer == layer:
            stream = decoder.advance(step, stream)
    return decoder.tape.model([*first, mask], _outputs(decoder.tape, [*stream, *seen]))


def head_graph(architecture: Architecture, weights: WeightIndex) -> ir.Model:
    """`x` to logits."""
    decoder, x = _decoder(architecture, weights), _tokens("x")
    return decoder.tape.model([x], [decoder.head(x)])


def _decoder(
    architecture: Architecture,
    weights: WeightIndex,
    mask: ir.Value | None = None,
    watch_qkv: Callable[[ir.Value], None] = lambda qkv: None,
) -> Decoder:
    tape = Tape()

    def attend(layer: int, qkv: ir.Value) -> ir.Value:
        # Made on demand, since ONNX Runtime would compute its masks even if nothing read them.
        assert mask is not None
        watch_qkv(qkv)
        return PlainAttention(tape, architecture, weights, mask)(layer, qkv)

    return Decoder(tape, architecture, weights, Products(tape), attend)


def _outputs(tape: Tape, values: Iterable[ir.Value]) -> list[ir.Value]:
    return [tape.op("Identity", value) for value in values]


def _rows(name: str) -> ir.Value:
    return ir.val(name, ir.DataType.INT64, ["rows", "length"])


def _tokens(name: str) -> ir.Value:
    return ir.val(name, ir.DataType.FLOAT, ["tokens", f"{name}_width"])

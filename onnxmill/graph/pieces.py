"""The decoder in pieces, a graph each, for calibration to run one after another in float32.

A piece takes only the inputs that it reads, of these:

    hidden, x, token_ids, aside    a `Stream`
    mask                           int64 [rows, length], which cuts the tokens into rows
    qkv_N                          layer N's Q, K and V, for a layer that reads its keys and values
    routed                         the weighted sum of each token's experts
"""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxmill.families.architecture import Architecture, Attention
from onnxmill.graph.decoder import Decoder
from onnxmill.graph.experts import ExpertBranch
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.linear import Products
from onnxmill.graph.plain_attention import PlainAttention
from onnxmill.graph.states import PlainStates
from onnxmill.graph.steps import LayerStep, Stream, layer_steps
from onnxmill.graph.tape import Tape

_INT64 = ir.DataType.INT64
NEXT = "next_"  # starts the name of each output


class Operators:
    """What a piece multiplies and attends with. These are the stock ones."""

    @property
    def inputs(self) -> Collection[ir.Value]:
        """Those that it has added to the piece."""
        return ()

    def products(self, tape: Tape) -> Products:
        return Products(tape)

    def attention(self, tape: Tape, layer: int, qkv: ir.Value) -> ir.Value | None:
        """For a layer that makes its own keys and values. None leaves it to `PlainAttention`."""
        return None

    def feeds(self, mask: NDArray[Any] | None) -> dict[str, NDArray[Any]]:
        return {}


STOCK = Operators()


def embedding_graph(architecture: Architecture, weights: WeightIndex) -> ir.Model:
    """`input_ids` to `hidden` and `x`."""
    piece = _Piece(architecture, weights)
    stream = piece.decoder.embed(piece.input("input_ids"))
    return piece.model(hidden=stream.hidden, x=stream.x)


def step_graph(
    architecture: Architecture, weights: WeightIndex, operators: Operators, step: LayerStep
) -> ir.Model:
    """To whatever the step changes of the stream, or leaves for later ones, each under its name.

    The experts' step starts from `routed`, so that no graph needs all of their weights.
    """
    piece = _Piece(architecture, weights, operators)
    decoder, first = piece.decoder, piece.stream()
    if step.role == "experts":
        stream = decoder.after_experts(step.layer, first, piece.input("routed"))
    else:
        stream = decoder.advance(step, first)
    pairs = zip(Stream._fields, stream, first, strict=True)
    left = {name: new for name, new, old in pairs if new not in (None, old)}
    if any(mixer.reads_layer == step.layer for mixer in architecture.attentions.values()):
        left |= piece.seen
    return piece.model(**left)


def routing_graph(architecture: Architecture, weights: WeightIndex, layer: int) -> ir.Model:
    """To `chosen` and `weights`, a `Routing`."""
    piece = _Piece(architecture, weights)
    stream = piece.stream()
    return piece.model(
        **ExpertBranch(piece.decoder, layer).route(stream.hidden, stream.x)._asdict()
    )


def expert_graph(
    architecture: Architecture,
    weights: WeightIndex,
    operators: Operators,
    layer: int,
    whole: bool,
) -> ir.Model:
    """`x` through one expert, whose matrices and biases have the names of the stacks.

    Unless `whole`, it stops at what `down` multiplies.
    """
    piece = _Piece(architecture, weights, operators)
    decoder, name = piece.decoder, f"layers.{layer}.experts"
    gate, up = (decoder.linear(f"{name}.{role}", piece.input("x")) for role in ("gate", "up"))
    x = decoder.gated(ExpertBranch(decoder, layer).experts.each, gate, up)
    return piece.model(x=decoder.linear(f"{name}.down", x) if whole else x)


def product_graph(
    architecture: Architecture, weights: WeightIndex, operators: Operators, matrix: str
) -> ir.Model:
    """`x` times one matrix, without its bias."""
    piece = _Piece(architecture, weights, operators)
    return piece.model(x=piece.decoder.products(piece.input("x"), weights.matrices[matrix]))


def layer_graph(architecture: Architecture, weights: WeightIndex, layer: int) -> ir.Model:
    """A whole layer, to `hidden`, `x`, and Q, K and V side by side, before RoPE."""
    piece = _Piece(architecture, weights)
    stream = piece.stream()
    for step in layer_steps(architecture):
        if step.layer == layer:
            stream = piece.decoder.advance(step, stream)
    return piece.model(hidden=stream.hidden, x=stream.x, **piece.seen)


def head_graph(architecture: Architecture, weights: WeightIndex) -> ir.Model:
    """`x` to logits."""
    piece = _Piece(architecture, weights)
    return piece.model(logits=piece.decoder.head(piece.input("x")))


class _Piece:
    def __init__(
        self, architecture: Architecture, weights: WeightIndex, operators: Operators = STOCK
    ) -> None:
        tape = Tape()
        self.decoder = Decoder(tape, architecture, weights, operators.products(tape), self._attend)
        self._operators = operators
        self.seen: dict[str, ir.Value] = {}  # what attention was given
        self._inputs: dict[str, ir.Value] = {}

    def input(self, name: str) -> ir.Value:
        if name in ("input_ids", "mask"):
            value = ir.val(name, _INT64, ["rows", "length"])
        elif name == "token_ids":
            value = ir.val(name, _INT64, ["tokens"])
        else:
            value = ir.val(name, ir.DataType.FLOAT, ["tokens", f"{name}_width"])
        return self._inputs.setdefault(name, value)

    def stream(self) -> Stream:
        return Stream(*map(self.input, Stream._fields))

    def model(self, **outputs: ir.Value) -> ir.Model:
        tape = self.decoder.tape
        copies = [tape.op("Identity", value) for value in outputs.values()]
        for name, copy in zip(outputs, copies, strict=True):
            copy.name = NEXT + name
        model = RemoveUnusedNodesPass()(tape.model([], copies)).model
        model.graph.inputs.extend(value for value in self._inputs.values() if value.uses())
        model.graph.inputs.extend(self._operators.inputs)
        return model

    def _attend(self, layer: int, x: ir.Value) -> ir.Value:
        decoder = self.decoder
        arguments = (decoder.tape, decoder.architecture, decoder.weights, self.input("mask"))
        mixer = decoder.architecture.layers[layer].mixer
        if not isinstance(mixer, Attention):
            return PlainStates(*arguments)(layer, x)
        self.seen[f"qkv_{layer}"] = x
        if mixer.reads_layer is None and (own := self._operators.attention(decoder.tape, layer, x)):
            return own
        attention = PlainAttention(*arguments)
        if mixer.reads_layer is not None:
            attention.keep(mixer.reads_layer, self.input(f"qkv_{mixer.reads_layer}"))
        return attention(layer, x)

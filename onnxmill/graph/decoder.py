"""The decoder stack that all graphs share. Values are [tokens, width], rows laid end to end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Attention, DenseMlp
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.linear import Products, look_up
from onnxmill.graph.tape import Tape

# (layer number, Q, K and V side by side) -> the attended values, [tokens, heads * head size]
Attend: TypeAlias = Callable[[int, ir.Value], ir.Value]
Role: TypeAlias = Literal["qkv", "attention_out", "gate_up", "down"]

_FLOAT = ir.DataType.FLOAT


class LayerStep(NamedTuple):
    """A link in the decoder's chain. It begins by multiplying one input by its matrices."""

    layer: int
    role: Role

    @property
    def matrices(self) -> tuple[str, ...]:
        roles = ("gate", "up") if self.role == "gate_up" else (self.role,)
        return tuple(f"layers.{self.layer}.{role}" for role in roles)

    @property
    def adds_to_residual(self) -> bool:
        return self.role in ("attention_out", "down")


def layer_steps(architecture: Architecture) -> list[LayerStep]:
    layers = range(len(architecture.layers))
    return [LayerStep(layer, role) for layer in layers for role in get_args(Role)]


class Stream(NamedTuple):
    """What one step hands to the next."""

    hidden: ir.Value  # the residual
    x: ir.Value  # what the next matrices multiply


@dataclass(frozen=True)
class Decoder:
    tape: Tape
    architecture: Architecture
    weights: WeightIndex
    products: Products
    attention: Attend

    def logits(self, input_ids: ir.Value, wanted: ir.Value | None = None) -> ir.Value:
        """Float32 [tokens, vocab] from ids [batch, length]; only the `wanted` tokens, if given."""
        last_attention = LayerStep(len(self.architecture.layers) - 1, "qkv")
        stream = self.embed(input_ids)
        for step in layer_steps(self.architecture):
            stream = self.advance(step, stream)
            if wanted is not None and step == last_attention:
                # The other tokens have left their keys and values, and nothing else reads them.
                stream = Stream(*(self.tape.op("Gather", value, wanted) for value in stream))
        return self.head(stream.x)

    def embed(self, input_ids: ir.Value) -> Stream:
        with self.tape.scope("embedding"):
            token_ids = self.tape.op("Reshape", input_ids, [-1])
            rows = look_up(self.tape, token_ids, self.weights.matrices["embedding"])
            return self._enter(0, self._scale(rows, self.architecture.embedding_scale))

    def advance(self, step: LayerStep, stream: Stream) -> Stream:
        hidden, layer = stream.hidden, f"layers.{step.layer}"
        with self.tape.scope(layer):
            products = [self._linear(name, stream.x) for name in step.matrices]
            match step.role:
                case "qkv":
                    return Stream(hidden, self._attend(step.layer, *products))
                case "attention_out":
                    hidden = self._add_branch(hidden, products[0], f"{layer}.attention_out_norm")
                    return Stream(hidden, self._norm(f"{layer}.mlp_norm", hidden))
                case "gate_up":
                    mlp = self.architecture.layers[step.layer].mlp
                    return Stream(hidden, self._gated(mlp, *products))
                case "down":
                    hidden = self._add_branch(hidden, products[0], f"{layer}.mlp_out_norm")
                    return self._enter(step.layer + 1, hidden)

    def _enter(self, layer: int, hidden: ir.Value) -> Stream:
        past_the_last = layer == len(self.architecture.layers)
        norm = "final_norm" if past_the_last else f"layers.{layer}.attention_norm"
        return Stream(hidden, self._norm(norm, hidden))

    def _attend(self, layer: int, qkv: ir.Value) -> ir.Value:
        if (mixer := self.architecture.layers[layer].mixer).head_norms:
            qkv = self._norm_heads(f"layers.{layer}", mixer, qkv)
        with self.tape.scope(f"layers.{layer}.attention"):
            return self.attention(layer, qkv)

    def head(self, x: ir.Value) -> ir.Value:
        tape, architecture = self.tape, self.architecture
        table = self.weights.matrices["embedding" if architecture.tied_head else "head"]
        with tape.scope("head"):
            logits = self.products(x, table)
            if tape.float_type != _FLOAT:
                logits = tape.cast(logits, _FLOAT)
            if architecture.logit_scale != 1:
                logits = tape.op("Mul", logits, np.float32(architecture.logit_scale))
            if architecture.logit_softcap:
                logits = soft_cap(tape, logits, architecture.logit_softcap)
            if architecture.masked_token_ids:
                masked = np.isin(np.arange(architecture.vocab_size), architecture.masked_token_ids)
                logits = tape.op("Where", masked, np.finfo(np.float32).min, logits)
            return logits

    def _linear(self, name: str, x: ir.Value) -> ir.Value:
        with self.tape.scope(name):
            product = self.products(x, self.weights.matrices[name])
            if bias := self.weights.tensors.get(f"{name}.bias"):
                return self.tape.op("Add", product, self.tape.floats(bias))
            return product

    def _add_branch(self, hidden: ir.Value, branch: ir.Value, norm: str) -> ir.Value:
        if self.architecture.branch_norms:
            branch = self._norm(norm, branch)
        return self.products.add(hidden, branch)

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        tape, epsilon = self.tape, self.architecture.norm_epsilon
        with tape.scope(name):
            gain = tape.floats(self.weights.tensors[name])
            if self.architecture.norm == "layer":
                bias = tape.floats(self.weights.tensors[f"{name}.bias"])
                return tape.op("LayerNormalization", x, gain, bias, epsilon=epsilon)
            # ONNX Runtime fuses these standard operators into one. Squares overflow float16.
            narrow = tape.float_type != _FLOAT
            wide = tape.cast(x, _FLOAT) if narrow else x
            mean_square = tape.op("ReduceMean", tape.op("Pow", wide, np.float32(2)), [-1])
            root = tape.op("Sqrt", tape.op("Add", mean_square, np.float32(epsilon)))
            unit = tape.op("Div", wide, root)
            return tape.op("Mul", tape.cast(unit, tape.float_type) if narrow else unit, gain)

    def _norm_heads(self, layer: str, mixer: Attention, qkv: ir.Value) -> ir.Value:
        tape, sizes = self.tape, mixer.qkv_sizes

        def each_head(role: str, x: ir.Value, width: int) -> ir.Value:
            heads = tape.op("Reshape", x, [-1, mixer.head_size])
            return tape.op("Reshape", self._norm(f"{layer}.{role}", heads), [-1, width])

        query, key, value = tape.ops(3, "Split", qkv, list(sizes), axis=1)
        query, key = each_head("query_norm", query, sizes[0]), each_head("key_norm", key, sizes[1])
        return tape.op("Concat", query, key, value, axis=1)

    def _gated(self, mlp: DenseMlp, gate: ir.Value, up: ir.Value) -> ir.Value:
        tape = self.tape
        match mlp.activation:
            case "silu":
                gate = tape.op("Mul", gate, tape.op("Sigmoid", gate))
            case "gelu":
                gate = tape.op("Gelu", gate)
            case "gelu_tanh":
                gate = tape.op("Gelu", gate, approximate="tanh")
            case "gegelu":
                if limit := mlp.limit:
                    gate = tape.op("Clip", gate, None, limit)
                    up = tape.op("Clip", up, -limit, limit)
                gate = tape.op("Mul", gate, tape.op("Sigmoid", tape.op("Mul", gate, 1.702)))
                up = tape.op("Add", up, 1.0)
        return self.products.multiply(gate, up)

    def _scale(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.tape.op("Mul", x, factor)


def soft_cap(tape: Tape, x: ir.Value, cap: float) -> ir.Value:
    limit = np.float32(cap)
    return tape.op("Mul", tape.op("Tanh", tape.op("Div", x, limit)), limit)

"""Layers that keep a state of fixed size in place of keys and values.

Both classes take what `Decoder` hands to a mixer, as [tokens, width]: B * x for a `Convolution`,
and QKV, strength and decay side by side for a `DeltaRule`.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Convolution, DeltaRule, Mixer
from onnxmill.graph.cached_attention import Step
from onnxmill.graph.index import StoredTensor, WeightIndex
from onnxmill.graph.tape import Tape

_FLOAT = ir.DataType.FLOAT
_LENGTH_EPSILON = 1e-6  # added to the squared length of a query or a key


def state_shapes(mixer: Mixer) -> dict[str, tuple[int, ...]]:
    """What a layer keeps of one row, as `LayerMemory.states` lists it."""
    match mixer:
        case Convolution():
            return {"convolution": (mixer.channels, mixer.taps - 1)}
        case DeltaRule():
            return {
                "convolution": (sum(mixer.qkv_sizes), mixer.taps - 1),
                "recurrent": (mixer.value_heads, mixer.key_size, mixer.value_size),
            }
    return {}


class CachedStates:
    """Collects the states' inputs and outputs in `past` and `present` as layers are added.

    The rows are unpadded. Both operators go token by token, so a row's bits depend on neither its
    batch nor its chunks, and both can update a state in place. ONNX Runtime's `GatedDeltaNet` is
    many times slower on a CPU, and scales q and k with another epsilon.
    """

    def __init__(
        self, tape: Tape, architecture: Architecture, weights: WeightIndex, step: Step
    ) -> None:
        self._tape, self._layers, self._weights = tape, architecture.layers, weights
        self._new_tokens = step.new_tokens
        self.past: list[ir.Value] = []
        self.present: list[ir.Value] = []

    def __call__(self, number: int, x: ir.Value) -> ir.Value:
        tape, mixer = self._tape, self._layers[number].mixer
        assert isinstance(mixer, Convolution | DeltaRule)
        new_tokens = tape.op("Unsqueeze", self._new_tokens, [0])
        by_row = tape.op("Concat", [-1], new_tokens, [_input_width(mixer)], axis=0)
        x = tape.op("Reshape", x, by_row)
        if isinstance(mixer, DeltaRule):
            x = self._delta_rule(number, mixer, x)
        else:
            x = self._convolve(number, x, "none")
        return tape.op("Reshape", x, [-1, mixer.qkv_sizes[-1]])

    def _convolve(self, number: int, x: ir.Value, activation: str) -> ir.Value:
        tape, past = self._tape, self._past(number, "convolution")
        inputs = (_swap(tape, x), *_filter(self._weights, number), past)
        outputs = tape.ops(2, "com.microsoft.CausalConvWithState", *inputs, activation=activation)
        return _swap(tape, self._keep(past, *outputs))

    def _delta_rule(self, number: int, rule: DeltaRule, x: ir.Value) -> ir.Value:
        tape = self._tape
        qkv, strength, decay = _rule_inputs(tape, rule, x)
        query, key, value = _query_key_value(tape, rule, self._convolve(number, qkv, "silu"))
        # The standard Softplus rounds the last few elements of a tensor in another way.
        no_bias = np.zeros(rule.value_heads, np.float32)
        rates = _decay_rates(tape, self._weights, number)
        gates = tape.ops(2, "com.microsoft.LinearAttentionGate", decay, no_bias, rates, strength)
        past = self._past(number, "recurrent")
        outputs = tape.ops(
            2,
            "com.microsoft.LinearAttention",
            *(query, key, value, past, *gates),
            q_num_heads=rule.key_heads,
            kv_num_heads=rule.value_heads,
            scale=rule.key_size**-0.5,
            update_rule="gated_delta",
        )
        return self._keep(past, *outputs)

    def _past(self, number: int, kind: str) -> ir.Value:
        shape = ir.Shape(["batch_size", *state_shapes(self._layers[number].mixer)[kind]])
        return ir.val(f"past_state.{number}.{kind}", _FLOAT, shape)

    def _keep(self, past: ir.Value, output: ir.Value, present: ir.Value) -> ir.Value:
        present.name = str(past.name).replace("past", "present")
        present.type, present.shape = past.type, past.shape
        self.past.append(past)
        self.present.append(present)
        return output


class PlainStates:
    """Over whole padded rows, in standard operators.

    Padding becomes zeros. Before a row, they leave its state at zero; after it, nothing reads them.
    """

    def __init__(
        self, tape: Tape, architecture: Architecture, weights: WeightIndex, mask: ir.Value
    ) -> None:
        """`mask` is int64 [batch, length], with 1 at real tokens."""
        self._tape, self._layers, self._weights = tape, architecture.layers, weights
        self._mask = mask

    def __call__(self, number: int, x: ir.Value) -> ir.Value:
        tape, mixer = self._tape, self._layers[number].mixer
        assert isinstance(mixer, Convolution | DeltaRule)
        by_row = tape.op("Concat", tape.op("Shape", self._mask), [_input_width(mixer)], axis=0)
        real = tape.op("Unsqueeze", tape.cast(self._mask, ir.DataType.BOOL), [2])
        x = tape.op("Where", real, tape.op("Reshape", x, by_row), 0.0)
        if isinstance(mixer, DeltaRule):
            x = self._delta_rule(number, mixer, x)
        else:
            x = self._convolve(number, x)
        return tape.op("Reshape", x, [-1, mixer.qkv_sizes[-1]])

    def _convolve(self, number: int, x: ir.Value) -> ir.Value:
        tape, (taps, bias) = self._tape, _filter(self._weights, number)
        channels, _, width = taps.shape
        x, tensors = _swap(tape, x), filter(None, (taps, bias))
        return _swap(tape, tape.op("Conv", x, *tensors, group=channels, pads=[width - 1, 0]))

    def _delta_rule(self, number: int, rule: DeltaRule, x: ir.Value) -> ir.Value:
        tape, heads = self._tape, rule.value_heads
        qkv, strength, decay = _rule_inputs(tape, rule, x)
        qkv = self._convolve(number, qkv)
        qkv = tape.op("Mul", qkv, tape.op("Sigmoid", qkv))
        query, key, value = _query_key_value(tape, rule, qkv)
        rates = _decay_rates(tape, self._weights, number)
        kept = tape.op("Exp", tape.op("Mul", tape.op("Softplus", decay), rates))

        def by_step(x: ir.Value, own_heads: int) -> ir.Value:
            """[length, batch, value heads, 1, size]"""
            x = tape.op("Reshape", _swap(tape, x, [1, 0, 2]), [0, 0, own_heads, 1, -1])
            shared = [head * own_heads // heads for head in range(heads)]
            return x if own_heads == heads else tape.op("Gather", x, shared, axis=2)

        steps = [
            by_step(tape.op("Mul", query, rule.key_size**-0.5), rule.key_heads),
            by_step(key, rule.key_heads),
            *(by_step(x, heads) for x in (value, tape.op("Sigmoid", strength), kept)),
        ]
        batch = tape.op("Shape", self._mask, end=1)
        shape = tape.op("Concat", batch, list(state_shapes(rule)["recurrent"]), axis=0)
        body = _rule_step(f"layers.{number}.rule/", rule)
        zeros = tape.op("Expand", 0.0, shape)
        _, read = tape.ops(2, "Scan", zeros, *steps, body=body, num_scan_inputs=len(steps))
        return _swap(tape, read, [1, 0, 2, 3, 4])


def _rule_step(prefix: str, rule: DeltaRule) -> ir.Graph:
    """One token of every row: from the state and the token's values, the next state and Sᵀq."""
    tape, keys, values = Tape(prefix=prefix), rule.key_size, rule.value_size

    def each_head(name: str, *shape: int) -> ir.Value:
        return ir.val(prefix + name, _FLOAT, ir.Shape([None, rule.value_heads, *shape]))

    past = each_head("state", keys, values)
    sizes = {"query": keys, "key": keys, "value": values, "strength": 1, "kept": 1}
    query, key, value, strength, kept = token = [each_head(n, 1, s) for n, s in sizes.items()]
    state = tape.op("Mul", past, kept)
    change = tape.op("Mul", tape.op("Sub", value, tape.op("MatMul", key, state)), strength)
    state = tape.op("Add", state, tape.op("MatMul", _swap(tape, key, [0, 1, 3, 2]), change))
    read = tape.op("MatMul", query, state)
    for output, like in ((state, past), (read, value)):
        output.type, output.shape = like.type, like.shape
    return ir.Graph([past, *token], [state, read], nodes=tape.nodes, name="delta_rule")


def _input_width(mixer: Convolution | DeltaRule) -> int:
    if isinstance(mixer, Convolution):
        return mixer.channels
    return sum(mixer.qkv_sizes) + 2 * mixer.value_heads


def _filter(weights: WeightIndex, number: int) -> tuple[StoredTensor, StoredTensor | None]:
    name = f"layers.{number}.convolution"
    return weights.tensors[name], weights.tensors.get(f"{name}.bias")


def _decay_rates(tape: Tape, weights: WeightIndex, number: int) -> ir.Value:
    return tape.op("Neg", tape.op("Exp", weights.tensors[f"layers.{number}.decay_log"]))


def _rule_inputs(tape: Tape, rule: DeltaRule, x: ir.Value) -> Sequence[ir.Value]:
    """QKV, strength and decay."""
    sizes = [sum(rule.qkv_sizes), rule.value_heads, rule.value_heads]
    return tape.ops(3, "Split", x, sizes, axis=2)


def _query_key_value(tape: Tape, rule: DeltaRule, qkv: ir.Value) -> Sequence[ir.Value]:
    """Each is [batch, length, width]. Every head of the first two has length 1."""
    size, (queries, keys, values) = rule.key_size, rule.qkv_sizes
    both, value = tape.ops(2, "Split", qkv, [queries + keys, values], axis=2)
    # Spelled as an RMS norm, which ONNX Runtime fuses into one operator.
    heads = tape.op("Reshape", both, [0, 0, -1, size])
    mean_square = tape.op("ReduceMean", tape.op("Pow", heads, 2.0), [-1])
    root = tape.op("Sqrt", tape.op("Add", mean_square, _LENGTH_EPSILON / size))
    heads = tape.op("Mul", tape.op("Div", heads, root), np.full(size, size**-0.5, np.float32))
    both = tape.op("Reshape", heads, [0, 0, queries + keys])
    return [*tape.ops(2, "Split", both, [queries, keys], axis=2), value]


def _swap(tape: Tape, x: ir.Value, axes: Sequence[int] = (0, 2, 1)) -> ir.Value:
    """By default, between [batch, length, channels] and [batch, channels, length]."""
    return tape.op("Transpose", x, perm=list(axes))

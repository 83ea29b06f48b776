"""What a mixer does to each token alone, before and after the part that looks at other tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Attention, Convolution, DeltaRule
from onnxmill.graph.parts import Parts

# The part that looks at other tokens: (layer number, [tokens, width]) -> [tokens, width]
#   Attention     Q, K and V side by side, or Q alone -> the attended values
#   Convolution   B * x -> its convolution
#   DeltaRule     Q, K, V, strength and decay side by side -> Sᵀq
Attend: TypeAlias = Callable[[int, ir.Value], ir.Value]


@dataclass(frozen=True)
class MixerBranch:
    parts: Parts
    attention: Attend
    layer: int

    def __call__(self, x: ir.Value) -> ir.Value:
        """From the layer's input to what `attention_out` multiplies."""
        qkv = self._linear("qkv", x)
        match mixer := self.parts.architecture.layers[self.layer].mixer:
            case Attention():
                return self._attention(mixer, x, qkv)
            case DeltaRule():
                return self._delta_rule(mixer, x, qkv)
            case Convolution():
                return self._convolution(mixer, qkv)

    def _attention(self, mixer: Attention, x: ir.Value, qkv: ir.Value) -> ir.Value:
        tape = self.parts.tape
        if mixer.head_norms or mixer.joint_norms or mixer.value_norm:
            qkv = self._normed(mixer, qkv)
        attended = self._mix(qkv)
        if mixer.gated:
            return tape.op("Mul", attended, tape.op("Sigmoid", self._linear("mixer_gate", x)))
        return attended

    def _normed(self, mixer: Attention, qkv: ir.Value) -> ir.Value:
        tape, size, sizes = self.parts.tape, mixer.head_size, mixer.qkv_sizes

        def normed(role: str, x: ir.Value, width: int) -> ir.Value:
            if mixer.head_norms:
                return self._each_head(partial(self._norm, role), x, size, width)
            return self._norm(role, x) if mixer.joint_norms else x

        if mixer.reads_layer is not None:
            return normed("query_norm", qkv, sizes[0])
        query, key, value = tape.ops(3, "Split", qkv, list(sizes), axis=1)
        query, key = normed("query_norm", query, sizes[0]), normed("key_norm", key, sizes[1])
        if mixer.value_norm:
            # Without a gain, ONNX Runtime would not fuse the norm.
            norm = partial(self.parts.rms_norm, gain=np.ones(size, tape.float_type.numpy()))
            value = self._each_head(norm, value, size, sizes[2])
        return tape.op("Concat", query, key, value, axis=1)

    def _delta_rule(self, mixer: DeltaRule, x: ir.Value, qkv: ir.Value) -> ir.Value:
        tape, norm = self.parts.tape, partial(self._norm, "value_norm")
        rates = (self._linear(role, x) for role in ("strength", "decay"))
        read = self._mix(tape.op("Concat", qkv, *rates, axis=1))
        read = self._each_head(norm, read, mixer.value_size, mixer.qkv_sizes[2])
        return tape.op("Mul", read, self.parts.activate("silu", self._linear("mixer_gate", x)))

    def _convolution(self, mixer: Convolution, qkv: ir.Value) -> ir.Value:
        tape = self.parts.tape
        before, after, x = tape.ops(3, "Split", qkv, list(mixer.qkv_sizes), axis=1)
        return tape.op("Mul", after, self._mix(tape.op("Mul", before, x)))

    def _mix(self, x: ir.Value) -> ir.Value:
        with self.parts.tape.scope(f"layers.{self.layer}.attention"):
            return self.attention(self.layer, x)

    def _each_head(
        self, norm: Callable[[ir.Value], ir.Value], x: ir.Value, size: int, width: int
    ) -> ir.Value:
        tape = self.parts.tape
        return tape.op("Reshape", norm(tape.op("Reshape", x, [-1, size])), [-1, width])

    def _linear(self, role: str, x: ir.Value) -> ir.Value:
        return self.parts.linear(f"layers.{self.layer}.{role}", x)

    def _norm(self, role: str, x: ir.Value) -> ir.Value:
        return self.parts.norm(f"layers.{self.layer}.{role}", x)

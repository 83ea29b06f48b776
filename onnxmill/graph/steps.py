"""The decoder as a chain of steps, which calibration can take one at a time."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Attention, DeltaRule, Experts, Layer

DenseRole: TypeAlias = Literal["qkv", "attention_out", "gate_up", "down"]
Role: TypeAlias = DenseRole | Literal["experts", "token_projection", "token_gate", "token_out"]


class Stream(NamedTuple):
    """What one step hands to the next. Each has a row for every token."""

    hidden: ir.Value  # the residual
    x: ir.Value  # what the next matrices multiply
    token_ids: ir.Value
    aside: ir.Value | None = None  # a part of a branch, kept for the step that completes it


class LayerStep(NamedTuple):
    """A link in the chain. Unless it is the experts', all its matrices multiply one input."""

    layer: int
    role: Role
    gated: bool = False  # Of "qkv": the mixer has a gate.

    @property
    def matrices(self) -> tuple[str, ...]:
        """Those that are quantized."""
        roles = {
            "qkv": ("qkv", "mixer_gate") if self.gated else ("qkv",),
            "gate_up": ("gate", "up"),
            "experts": ("experts.gate", "experts.up", "experts.down"),
        }
        return tuple(f"layers.{self.layer}.{role}" for role in roles.get(self.role, [self.role]))

    @property
    def adds_to_residual(self) -> bool:
        return self.role in ("attention_out", "down")


def layer_steps(architecture: Architecture) -> list[LayerStep]:
    layers = enumerate(architecture.layers)
    return [step for number, layer in layers for step in _steps(number, layer)]


def _steps(number: int, layer: Layer) -> Iterator[LayerStep]:
    mixer, mlp = layer.mixer, layer.mlp
    gated = mixer.gated if isinstance(mixer, Attention) else isinstance(mixer, DeltaRule)
    yield LayerStep(number, "qkv", gated)
    roles: list[Role] = ["attention_out"]
    if isinstance(mlp, Experts):
        roles += ["experts"]
    if not isinstance(mlp, Experts) or mlp.shared:
        roles += ["gate_up", "down"]
    if layer.token_input:
        roles += ["token_projection", "token_gate", "token_out"]
    yield from (LayerStep(number, role) for role in roles)

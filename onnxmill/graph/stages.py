"""A decoder as a chain of stages. Each begins by multiplying one input by its matrices."""

from typing import Literal, NamedTuple, TypeAlias, get_args

from onnxmill.families.architecture import Architecture

Role: TypeAlias = Literal["qkv", "attention_out", "gate_up", "down"]


class Stage(NamedTuple):
    layer: int
    role: Role

    @property
    def matrices(self) -> tuple[str, ...]:
        roles = ("gate", "up") if self.role == "gate_up" else (self.role,)
        return tuple(f"layers.{self.layer}.{role}" for role in roles)

    @property
    def adds_to_residual(self) -> bool:
        return self.role in ("attention_out", "down")


def stages(architecture: Architecture) -> list[Stage]:
    layers = range(len(architecture.layers))
    return [Stage(layer, role) for layer in layers for role in get_args(Role)]

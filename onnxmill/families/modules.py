"""Layouts from the modules under `model.layers.N`, where every family keeps its layers."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from onnxmill.families.architecture import Architecture, Mixer
from onnxmill.families.weights import Layout, Rows, linear

# For each of a layer's weights, the modules that are stacked in it, with their shapes.
Modules: TypeAlias = dict[str, dict[str, tuple[int, ...]]]


def attention_modules(mixer: Mixer, hidden: int, out: str = "o_proj") -> Modules:
    sizes = zip("qkv", mixer.qkv_sizes, strict=True)
    return {
        "qkv": {f"self_attn.{part}_proj": (size, hidden) for part, size in sizes if size},
        "attention_out": {f"self_attn.{out}": (hidden, mixer.qkv_sizes[0])},
    }


def layer_layout(index: int, modules: Modules, biased: Collection[str] = ()) -> Layout:
    layout: Layout = {}
    for role, shapes in modules.items():
        pieces = (layer_rows(index, module, shape) for module, shape in shapes.items())
        layout |= linear(f"layers.{index}.{role}", *pieces, bias=role in biased)
    return layout


def norm_layout(architecture: Architecture, norms: Mapping[str, str]) -> Layout:
    """Norms that every layer has, as wide as the residual: role -> module."""
    modules: Modules = {role: {name: (architecture.hidden_size,)} for role, name in norms.items()}
    layout: Layout = {}
    for index in range(len(architecture.layers)):
        layout |= layer_layout(index, modules)
    return layout


def parameter(index: int, role: str, tensor: str, size: int) -> Layout:
    """A vector that is no module's `weight`."""
    return {f"layers.{index}.{role}": (Rows(f"model.layers.{index}.{tensor}", (size,)),)}


def layer_rows(
    index: int, module: str, shape: tuple[int, ...], selection: range | None = None
) -> Rows:
    return Rows(f"model.layers.{index}.{module}.weight", shape, selection)

"""Holds an architecture that was read from a file to what the kernels take for granted."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from onnxmill.artifact import ModelSpec
from onnxmill.families.architecture import Architecture, Attention, DeltaRule, Experts, Layer
from onnxmill.graph.memories import layer_memories
from onnxmill.graph.rotary import regimes, rope_switches, turning_pairs

_MAY_BE_ZERO = ("reads_layer", "head_step", "masked_token_ids")
_INT32_END = 2**31


def impossible(architecture: Architecture) -> Iterator[str]:
    """Take only the first: each check relies on those before it."""
    yield from _out_of_range("layers", architecture)
    for number, layer in enumerate(architecture.layers):
        if not (_mixer_is_sound(architecture, number) and _mlp_is_sound(layer)):
            yield f"layer {number}"


def fits_spec(architecture: Architecture, spec: ModelSpec) -> bool:
    """The engine sizes its buffers by the spec, and the kernels fill them by the architecture."""
    return (
        (architecture.vocab_size, architecture.context_length)
        == (spec.vocab_size, spec.context_length)
        and len(architecture.layers) == spec.layers
        and layer_memories(architecture) == spec.memories
        and rope_switches(architecture) == {spec.rope_switch} - {None}
    )


def _out_of_range(name: str, value: object) -> Iterator[str]:
    if is_dataclass(value):
        for field in fields(value):
            yield from _out_of_range(field.name, getattr(value, field.name))
    elif isinstance(value, tuple):
        for item in value:
            yield from _out_of_range(name, item)
    elif type(value) is int and not (name not in _MAY_BE_ZERO) <= value < _INT32_END:
        yield f"{name} of {value}"


def _mixer_is_sound(architecture: Architecture, number: int) -> bool:
    mixer = architecture.layers[number].mixer
    if not isinstance(mixer, Attention):
        grouped = not isinstance(mixer, DeltaRule) or mixer.value_heads % mixer.key_heads == 0
        return grouped and mixer.taps > 1
    if (source := mixer.reads_layer) is not None:
        owner = architecture.attentions.get(source)
        if source >= number or owner is None or owner.reads_layer is not None:
            return False
        if (owner.kv_heads, owner.head_size) != (mixer.kv_heads, mixer.head_size):
            return False
    pairs, parts = turning_pairs(mixer), regimes(mixer, architecture.context_length)
    return (
        mixer.heads % mixer.kv_heads == 0
        and mixer.head_size % 8 == 0
        and 2 * pairs <= mixer.head_size
        and all(0 < len(rope.frequencies) == pairs for rope, _ in parts)
    )


def _mlp_is_sound(layer: Layer) -> bool:
    if not isinstance(mlp := layer.mlp, Experts):
        return True
    return mlp.active <= mlp.count and (mlp.shared is not None or not mlp.shared_gated)

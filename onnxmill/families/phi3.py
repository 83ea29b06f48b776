"""Phi-3-mini, Phi-3.5-mini, Phi-4 and Phi-4-mini: fused matrices, partial RoPE and LongRoPE."""

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture, LongRope, Rope
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    layer_rows,
)
from onnxmill.families.rope import (
    as_rope,
    frequencies,
    long_context_amplitude,
    rope_settings,
    rotated_size,
)
from onnxmill.families.weights import Layout, linear


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(
        rms_norm_eps=1e-5, rope_theta=10_000.0, original_max_position_embeddings=4096
    )
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        config.require(key, False)
    rope, long_rope = _read_ropes(config)
    plain = llama.read_architecture(config, rope)
    architecture = plain.with_mixers(window=llama.sliding_window(config), long_rope=long_rope)
    return architecture, _read_layout(architecture, config.size("intermediate_size"))


def _read_ropes(config: Config) -> tuple[Rope, LongRope | None]:
    settings = rope_settings(config)
    base = settings.number("rope_theta")
    dims = rotated_size(config, llama.head_size(config))
    if settings.get("rope_type") == "default":
        return as_rope(frequencies(base, dims)), None

    # Early Phi-3 configs called LongRoPE "su" and "yarn".
    settings.require("rope_type", "longrope", "su", "yarn")
    switch = config.size("original_max_position_embeddings")
    stretch = settings.optional_number("factor") or config.size("max_position_embeddings") / switch
    amplitude = settings.optional_number("attention_factor") or long_context_amplitude(
        stretch, switch
    )
    short, long = (
        as_rope(frequencies(base, dims, settings.numbers(key, dims // 2)), amplitude)
        for key in ("short_factor", "long_factor")
    )
    return short, LongRope(switch, long)


def _read_layout(architecture: Architecture, mlp: int) -> Layout:
    layout, hidden = llama.read_layout(architecture), architecture.hidden_size
    for index, layer in enumerate(architecture.layers):
        qkv = layer_rows(index, "self_attn.qkv_proj", (sum(layer.mixer.qkv_sizes), hidden))
        layout |= linear(f"layers.{index}.qkv", qkv)
        for role, half in (("gate", range(mlp)), ("up", range(mlp, 2 * mlp))):
            rows = layer_rows(index, "mlp.gate_up_proj", (2 * mlp, hidden), half)
            layout |= linear(f"layers.{index}.{role}", rows)
    return layout

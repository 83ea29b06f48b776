"""Qwen3.5 and 3.6: a gated delta rule on three layers of four, gated attention on the rest."""

from onnxmill.families import gemma, llama, qwen3
from onnxmill.families.architecture import Architecture, Attention, DeltaRule
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    Modules,
    layer_layout,
    layer_rows,
    parameter,
)
from onnxmill.families.rope import rotated_size, scaled_rope
from onnxmill.families.weights import Layout, linear

_DEFAULTS = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    architecture = read_architecture(config)
    return architecture, read_layout(architecture, config)


def read_architecture(config: Config) -> Architecture:
    config = config.with_defaults(**llama.DEFAULTS, **_DEFAULTS)
    config.require("attn_output_gate", True)
    for key in ("hidden_act", "output_gate_type"):
        config.require(key, "silu", "swish")
    # In text, the three axes of the `mrope` settings all hold the same position.
    rope = scaled_rope(config, rotated_size(config, llama.head_size(config)))
    plain = llama.read_architecture(config, rope).with_mixers(head_norms=True, gated=True)
    full = config.every(config.size("full_attention_interval"))
    value_heads, key_heads = llama.head_counts(
        config, "linear_num_value_heads", "linear_num_key_heads"
    )
    rule = DeltaRule(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=config.size("linear_key_head_dim"),
        value_size=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim"),
    )
    return llama.with_other_mixer(plain, rule, config.layer_types(full, "linear_attention"))


def read_layout(architecture: Architecture, config: Config, mlp: str = "mlp") -> Layout:
    hidden, biased = architecture.hidden_size, llama.configured_biases(config)
    layout = llama.read_layout(architecture, biased, mlp) | qwen3.query_and_key_norms(architecture)
    # Not to the delta rule's norm, which comes below.
    layout = gemma.add_one_to_norms(layout)
    for index, layer in enumerate(architecture.layers):
        if isinstance(layer.mixer, Attention):
            layout |= _gated_attention(index, layer.mixer, hidden, "qkv" in biased)
        elif isinstance(layer.mixer, DeltaRule):
            layout |= _delta_rule(index, layer.mixer, hidden)
    return layout


def _gated_attention(index: int, mixer: Attention, hidden: int, bias: bool) -> Layout:
    """`q_proj` holds each head's query, then its gate."""
    size, (queries, keys, _) = mixer.head_size, mixer.qkv_sizes
    parts = [
        layer_rows(index, "self_attn.q_proj", (2 * queries, hidden), range(at, at + size))
        for at in range(0, 2 * queries, size)
    ]
    key_value = (layer_rows(index, f"self_attn.{kv}_proj", (keys, hidden)) for kv in "kv")
    layout = linear(f"layers.{index}.qkv", *parts[::2], *key_value, bias=bias)
    return layout | linear(f"layers.{index}.mixer_gate", *parts[1::2], bias=bias)


def _delta_rule(index: int, rule: DeltaRule, hidden: int) -> Layout:
    channels, values, heads = sum(rule.qkv_sizes), rule.qkv_sizes[2], rule.value_heads
    modules: Modules = {
        "qkv": {"linear_attn.in_proj_qkv": (channels, hidden)},
        "mixer_gate": {"linear_attn.in_proj_z": (values, hidden)},
        "strength": {"linear_attn.in_proj_b": (heads, hidden)},
        "decay": {"linear_attn.in_proj_a": (heads, hidden)},
        "convolution": {"linear_attn.conv1d": (channels, 1, rule.taps)},
        "value_norm": {"linear_attn.norm": (rule.value_size,)},
        "attention_out": {"linear_attn.out_proj": (hidden, values)},
    }
    return (
        layer_layout(index, modules)
        | parameter(index, "decay.bias", "linear_attn.dt_bias", heads)
        | parameter(index, "decay_log", "linear_attn.A_log", heads)
    )

"""Gemma-2: Gemma with four norms per layer, soft caps, and a window on every other layer."""

from dataclasses import replace

from onnxmill.families import gemma, llama
from onnxmill.families.architecture import Architecture, Rope
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    norm_layout,
)
from onnxmill.families.weights import Layout

_NORMS = {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(
        num_key_value_heads=4,
        query_pre_attn_scalar=256,
        sliding_window=4096,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    architecture = read_architecture(config, config.layer_types(config.every(2))).with_mixers(
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        softcap=config.optional_number("attn_logit_softcapping"),
    )
    return architecture, gemma.add_one_to_norms(read_layout(architecture, config))


def read_architecture(config: Config, kinds: list[str], rope: Rope | None = None) -> Architecture:
    config = gemma.with_activation(config, config.get("hidden_activation"))
    plain = gemma.read_architecture(config, rope)
    return replace(
        llama.with_windows(plain, config, kinds),
        branch_norms=True,
        logit_softcap=config.optional_number("final_logit_softcapping"),
    )


def read_layout(architecture: Architecture, config: Config) -> Layout:
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    return layout | norm_layout(architecture, _NORMS)

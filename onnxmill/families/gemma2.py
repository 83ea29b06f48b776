"""Gemma-2: Gemma with four norms per layer, soft caps, and a window on every other layer."""

from dataclasses import replace

from onnxmill.families import gemma, llama
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout, linear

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
    plain = gemma.read_architecture(config, config.get("hidden_activation")).with_mixers(
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        softcap=config.optional_number("attn_logit_softcapping"),
    )
    architecture = replace(
        llama.with_windows(plain, config, range(0, len(plain.layers), 2)),
        branch_norms=True,
        logit_softcap=config.optional_number("final_logit_softcapping"),
    )
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    for index in range(len(architecture.layers)):
        for role, module in _NORMS.items():
            rows = llama.layer_rows(index, module, (architecture.hidden_size,))
            layout |= linear(f"layers.{index}.{role}", rows)
    return architecture, gemma.add_one_to_norms(layout)

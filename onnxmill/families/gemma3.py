"""Gemma 3: Gemma-2 with head norms in place of soft caps, and a RoPE for each type of layer."""

from onnxmill.families import gemma, gemma2, llama, qwen3
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import FULL, Config
from onnxmill.families.rope import of_layer_type
from onnxmill.families.weights import Layout

# A multimodal config leaves out every value that equals its default, sizes included.
DEFAULTS = {
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "vocab_size": 262_208,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(**DEFAULTS)
    config.require("attn_logit_softcapping")
    kinds = config.layer_types(config.every(config.optional_size("sliding_window_pattern") or 6))
    plain = gemma2.read_architecture(of_layer_type(config, FULL), kinds)
    architecture = llama.with_ropes(plain, config, kinds).with_mixers(
        scale=config.number("query_pre_attn_scalar") ** -0.5, head_norms=True
    )
    layout = gemma2.read_layout(architecture, config) | qwen3.query_and_key_norms(architecture)
    return architecture, gemma.add_one_to_norms(layout)

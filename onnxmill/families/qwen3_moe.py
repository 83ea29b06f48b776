"""Qwen3 with experts, on every layer or on some."""

from dataclasses import replace

from onnxmill.families import experts, llama, qwen3
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout

_DEFAULTS = {
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(**_DEFAULTS)
    config.require("dual_chunk_attention_config")
    window = llama.sliding_window(config) if config.flag("use_sliding_window") else None
    plain = llama.read_architecture(config).with_mixers(head_norms=True, window=window)
    mixture = replace(
        experts.read_experts(config, llama.read_mlp(config, "moe_intermediate_size")),
        softmax_over_all=not config.flag("norm_topk_prob"),
    )
    dense = {*range(len(plain.layers))} - {*config.every(config.size("decoder_sparse_step"))}
    if config.get("mlp_only_layers"):
        dense.update(config.indices("mlp_only_layers", "layer numbers"))
    architecture = experts.with_experts(plain, mixture, dense)
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    layout |= experts.read_layout(architecture, experts.OneByOne(), experts.Stacked())
    return architecture, layout | qwen3.query_and_key_norms(architecture)

"""Qwen2 and 2.5: Llama with biases on Q, K and V, and an optional window on the upper layers."""

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    architecture = read_architecture(config)
    return architecture, llama.read_layout(architecture, biased={"qkv"})


def read_architecture(config: Config) -> Architecture:
    config = config.with_defaults(num_key_value_heads=32, sliding_window=4096, max_window_layers=28)
    config.require("use_mrope", False)
    config.require("dual_chunk_attention_config")
    plain = llama.read_architecture(config)
    if not config.flag("use_sliding_window"):
        return plain
    lower_layers = range(int(config.optional_number("max_window_layers") or 0))
    return llama.with_windows(plain, config, config.layer_types(lower_layers))

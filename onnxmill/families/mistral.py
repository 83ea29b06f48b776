"""Mistral: Llama with one sliding window on every layer."""

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    config.require("layer_types")
    architecture = llama.read_architecture(config).with_mixers(window=llama.sliding_window(config))
    return architecture, llama.read_layout(architecture)

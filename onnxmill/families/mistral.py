"""Mistral: Llama with one sliding window on every layer."""

from dataclasses import replace

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture, Layer
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    config.require("layer_types")
    plain = llama.read_architecture(config)
    architecture = replace(plain, layers=(Layer(llama.sliding_window(config)),) * len(plain.layers))
    return architecture, llama.read_layout(architecture)

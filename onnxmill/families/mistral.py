"""Mistral and Ministral: Llama with a sliding window, on every layer or as `layer_types` says."""

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    architecture = read_architecture(config.with_defaults(sliding_window=4096))
    return architecture, llama.read_layout(architecture)


def read_architecture(config: Config) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8)
    return llama.with_windows(llama.read_architecture(config), config, config.layer_types(()))

"""Qwen3: Qwen2 without its biases, and with a norm on each query and key head."""

from dataclasses import replace

from onnxmill.families import llama, qwen2
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout, linear


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(head_dim=128)
    architecture = replace(qwen2.read_architecture(config), head_norms=True)
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    for index in range(len(architecture.layers)):
        for role, module in (("query_norm", "q_norm"), ("key_norm", "k_norm")):
            rows = llama.layer_rows(index, f"self_attn.{module}", (architecture.head_size,))
            layout |= linear(f"layers.{index}.{role}", rows)
    return architecture, layout

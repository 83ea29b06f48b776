"""Qwen3: Qwen2 without its biases, and with a norm on each query and key head."""

from onnxmill.families import llama, qwen2
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout, linear


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(head_dim=128)
    architecture = qwen2.read_architecture(config).with_mixers(head_norms=True)
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    for index, mixer in enumerate(architecture.mixers):
        for role, module in (("query_norm", "q_norm"), ("key_norm", "k_norm")):
            rows = llama.layer_rows(index, f"self_attn.{module}", (mixer.head_size,))
            layout |= linear(f"layers.{index}.{role}", rows)
    return architecture, layout

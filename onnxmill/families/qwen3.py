"""Qwen3: Qwen2 without its biases, and with a norm on each query and key head."""

from onnxmill.families import llama, qwen2
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    Modules,
    layer_layout,
)
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(head_dim=128)
    architecture = qwen2.read_architecture(config).with_mixers(head_norms=True)
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    return architecture, layout | query_and_key_norms(architecture)


def query_and_key_norms(architecture: Architecture, called: str = "norm") -> Layout:
    layout: Layout = {}
    for index, mixer in architecture.attentions.items():
        queries, keys, _ = mixer.qkv_sizes
        modules: Modules = {
            role: {f"self_attn.{part}_{called}": (size if mixer.joint_norms else mixer.head_size,)}
            for role, part, size in (("query_norm", "q", queries), ("key_norm", "k", keys))
            if size
        }
        layout |= layer_layout(index, modules)
    return layout

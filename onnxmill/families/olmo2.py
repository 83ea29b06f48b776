"""OLMo 2: norms on what each branch adds, not on what it reads, and over all heads together."""

from dataclasses import replace

from onnxmill.families import llama, qwen3
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    norm_layout,
)
from onnxmill.families.weights import Layout

_NORMS = {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    architecture = read_architecture(config)
    return architecture, read_layout(architecture, config)


def read_architecture(config: Config) -> Architecture:
    plain = llama.read_architecture(config.with_defaults(rms_norm_eps=1e-5))
    return replace(plain.with_mixers(joint_norms=True), input_norms=False, branch_norms=True)


def read_layout(architecture: Architecture, config: Config) -> Layout:
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    layout |= norm_layout(architecture, _NORMS)
    return layout | qwen3.query_and_key_norms(architecture)

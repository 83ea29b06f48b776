"""Mixtral: Mistral with experts."""

from onnxmill.families import experts, llama, mistral
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout

_ON_THE_HUB = experts.OneByOne(
    "block_sparse_moe.gate.weight", "block_sparse_moe.experts", ("w1", "w3", "w2")
)


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(
        rms_norm_eps=1e-5, rope_theta=1e6, num_experts=8, num_experts_per_tok=2
    )
    config.require("layer_types")
    mixture = experts.read_experts(config, llama.read_mlp(config, "intermediate_size"))
    architecture = experts.with_experts(mistral.read_architecture(config), mixture)
    layout = experts.read_layout(architecture, _ON_THE_HUB, experts.Stacked())
    return architecture, llama.read_layout(architecture) | layout

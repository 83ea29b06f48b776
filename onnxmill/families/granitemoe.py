"""Granite with experts."""

from onnxmill.families import experts, granite, llama
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout

_ON_THE_HUB = experts.Stacked(
    "block_sparse_moe.router.layer.weight",
    "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.output_linear.weight",
)
_IN_MEMORY = experts.Stacked(
    "block_sparse_moe.router.weight",
    "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.experts.down_proj",
)


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    mixture = experts.read_experts(config, llama.read_mlp(config, "intermediate_size"))
    architecture = experts.with_experts(granite.read_architecture(config), mixture)
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    layout |= experts.read_layout(architecture, _ON_THE_HUB, _IN_MEMORY)
    return architecture, granite.scale_branches(layout, config)

"""Qwen3.5 with experts, and a gated MLP that every token passes."""

from dataclasses import replace

from onnxmill.families import experts, llama, qwen3_5
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    Modules,
    layer_layout,
)
from onnxmill.families.weights import Layout

_DEFAULTS = {
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 512,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(**_DEFAULTS)
    config.require("mlp_only_layers", [])
    config.require("norm_topk_prob", True)
    shared = llama.read_mlp(config, "shared_expert_intermediate_size")
    mixture = experts.read_experts(config, llama.read_mlp(config, "moe_intermediate_size"))
    plain = qwen3_5.read_architecture(config.with_values(intermediate_size=shared.size))
    architecture = experts.with_experts(plain, replace(mixture, shared=shared, shared_gated=True))
    layout = qwen3_5.read_layout(architecture, config, mlp="mlp.shared_expert")
    gate: Modules = {"shared_gate": {"mlp.shared_expert_gate": (1, plain.hidden_size)}}
    for index in range(len(plain.layers)):
        layout |= layer_layout(index, gate)
    layout |= experts.read_layout(architecture, experts.Stacked(), experts.OneByOne())
    return architecture, layout

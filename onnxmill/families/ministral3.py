"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from onnxmill.families import llama, mistral
from onnxmill.families.architecture import Architecture, QueryGrowth
from onnxmill.families.config import Config
from onnxmill.families.rope import original_length, rope_settings, with_usual_rope
from onnxmill.families.weights import Layout

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = with_usual_rope(config.with_defaults(head_dim=128, rms_norm_eps=1e-5), _ROPE)
    config.require("layer_types")
    architecture = mistral.read_architecture(config)
    if rate := rope_settings(config).optional_number("llama_4_scaling_beta"):
        growth = QueryGrowth(rate, original_length(config))
        architecture = architecture.with_mixers(query_growth=growth)
    return architecture, llama.read_layout(architecture)

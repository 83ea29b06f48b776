"""gpt-oss: attention sinks, a window on every other layer, YaRN, and gegelu experts with biases."""

from dataclasses import replace

from onnxmill.families import experts, llama
from onnxmill.families.architecture import Architecture, DenseMlp, Experts
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    layer_rows,
    parameter,
)
from onnxmill.families.rope import with_usual_rope
from onnxmill.families.weights import Layout, Place, Rows, linear

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
}
_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = with_usual_rope(config.with_defaults(**_DEFAULTS), _ROPE)
    config.require("swiglu_alpha", 1.702)
    each = DenseMlp(config.size("intermediate_size"), "gegelu", config.number("swiglu_limit"))
    mixture = experts.read_experts(config, each)
    plain = llama.read_architecture(config).with_mixers(sinks=True)
    windowed = llama.with_windows(plain, config, config.layer_types(config.every(2)))
    architecture = experts.with_experts(windowed, mixture)
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    for index, mixer in architecture.attentions.items():
        layout |= parameter(index, "sinks", "self_attn.sinks", mixer.heads)
        layout |= _expert_layout(index, mixture, architecture.hidden_size)
    return architecture, layout


def _expert_layout(index: int, mixture: Experts, hidden: int) -> Layout:
    count, size = mixture.count, mixture.each.size
    router = layer_rows(index, "mlp.router", (count, hidden))
    layout = linear(f"layers.{index}.router", router, bias=True)
    stored = f"model.layers.{index}.mlp.experts"
    # The gate and the linear part take turns, row by row.
    roles = {
        "gate": Rows(f"{stored}.gate_up_proj", (2 * size, hidden), range(0, 2 * size, 2)),
        "up": Rows(f"{stored}.gate_up_proj", (2 * size, hidden), range(1, 2 * size, 2)),
        "down": Rows(f"{stored}.down_proj", (hidden, size)),
    }
    places = [Place(expert, count) for expert in range(count)]
    for role, rows in roles.items():
        name = f"layers.{index}.experts.{role}"
        bias = Rows(f"{rows.tensor}_bias", rows.shape[:1], rows.selection)
        layout[name] = tuple(replace(rows, place=place, transposed=True) for place in places)
        layout[f"{name}.bias"] = tuple(replace(bias, place=place) for place in places)
    return layout

"""Gemma 4: Gemma 3 with plain norms, unlike heads, shared keys, per-layer inputs and experts."""

from dataclasses import replace

from onnxmill.errors import BadInputError
from onnxmill.families import experts, gemma, gemma2, gemma3, gemma4_attention, llama
from onnxmill.families.architecture import Architecture, DenseMlp, Experts, Layer, TokenInput
from onnxmill.families.config import FULL, Config
from onnxmill.families.modules import (
    Modules,
    layer_layout,
    norm_layout,
    parameter,
)
from onnxmill.families.rope import with_usual_rope
from onnxmill.families.weights import Layout, Rows, scaled

_DEFAULTS = gemma3.DEFAULTS | {
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
}
_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_EXPERTS = experts.Stacked("router.proj.weight", "experts.gate_up_proj", "experts.down_proj")
_EXPERT_NORMS = {
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_out_norm": "post_feedforward_layernorm_2",
    "shared_out_norm": "post_feedforward_layernorm_1",
}


def describe_unified(config: Config) -> tuple[Architecture, Layout]:
    config.require("hidden_size_per_layer_input", 0)
    config.require("enable_moe_block", False)
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return describe(config.with_values(hidden_size_per_layer_input=0))


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = with_usual_rope(config.with_defaults(**_DEFAULTS), _ROPE)
    config = gemma.with_activation(config, config.get("hidden_activation"))
    config.require("attn_logit_softcapping")
    if config.get("use_bidirectional_attention") == "vision":  # Text stays causal.
        config = config.with_values(use_bidirectional_attention=None)
    kinds = [*config.layer_types(config.every(6))[:-1], FULL]
    mixers = gemma4_attention.read_mixers(config, kinds)
    token_input = _read_token_input(config)
    layers = (
        Layer(mixer, _read_mlp(config, shares_keys=mixer.reads_layer is not None), token_input)
        for mixer in mixers
    )
    plain = gemma2.read_architecture(config, kinds, mixers[-1].rope)
    architecture = replace(plain, layers=tuple(layers), layer_scales=True)
    layout = gemma2.read_layout(architecture, config)
    layout |= gemma4_attention.read_layout(architecture, config, kinds)
    return architecture, layout | _own_layout(architecture, config)


def _read_mlp(config: Config, shares_keys: bool) -> DenseMlp | Experts:
    mlp = llama.read_mlp(config, "intermediate_size")
    if shares_keys and config.flag("use_double_wide_mlp"):
        mlp = replace(mlp, size=2 * mlp.size)
    if not config.flag("enable_moe_block"):
        return mlp
    each = llama.read_mlp(config, "moe_intermediate_size")
    return replace(experts.read_experts(config, each, "top_k_experts"), shared=mlp, own_norms=True)


def _read_token_input(config: Config) -> TokenInput | None:
    if not config.get("hidden_size_per_layer_input"):
        return None
    if config.size("vocab_size_per_layer_input") < config.size("vocab_size"):
        raise BadInputError(
            "In config.json, vocab_size_per_layer_input is less than vocab_size, so some tokens "
            "have no per-layer embedding. If tokens were added, resize that table too."
        )
    branch = llama.read_mlp(config, "hidden_size_per_layer_input")
    return TokenInput(branch.size, branch.activation)


def _own_layout(architecture: Architecture, config: Config) -> Layout:
    layout, hidden = experts.read_layout(architecture, _EXPERTS), architecture.hidden_size
    if config.flag("enable_moe_block"):
        layout |= norm_layout(architecture, _EXPERT_NORMS)
    for index, layer in enumerate(architecture.layers):
        layout |= parameter(index, "scale", "layer_scalar", 1)
        if isinstance(layer.mlp, Experts):
            layout |= parameter(index, "router_norm", "router.scale", hidden)
            layout |= parameter(index, "router_scales", "router.per_expert_scale", layer.mlp.count)
        if layer.token_input:
            layout |= _token_input_layout(index, layer.token_input.size, config)
    return scaled(layout, hidden**-0.5, "router_norm", "token_projection")


def _token_input_layout(index: int, size: int, config: Config) -> Layout:
    """The model has one table and one projection, of which each layer takes its share."""
    hidden, width = config.size("hidden_size"), config.size("num_hidden_layers") * size
    share, tokens = range(index * size, (index + 1) * size), range(config.size("vocab_size"))
    table = (config.size("vocab_size_per_layer_input"), width)
    common = {
        "table": Rows(
            "model.embed_tokens_per_layer.weight", table, tokens, times=size**0.5, columns=share
        ),
        "projection": Rows("model.per_layer_model_projection.weight", (width, hidden), share),
        "norm": Rows("model.per_layer_projection_norm.weight", (size,)),
    }
    own: Modules = {
        "token_gate": {"per_layer_input_gate": (size, hidden)},
        "token_out": {"per_layer_projection": (hidden, size)},
        "token_out_norm": {"post_per_layer_input_norm": (hidden,)},
    }
    layout: Layout = {f"layers.{index}.token_{role}": (rows,) for role, rows in common.items()}
    return layout | layer_layout(index, own)

"""Llama 2 and 3, and SmolLM2. The other families state how they differ from it."""

from collections.abc import Collection
from dataclasses import replace

from onnxmill.errors import BadInputError
from onnxmill.families.architecture import (
    Activation,
    Architecture,
    Attention,
    DenseMlp,
    Experts,
    Layer,
    Mixer,
    Rope,
)
from onnxmill.families.config import FULL, SLIDING, Config
from onnxmill.families.modules import Modules, attention_modules, layer_layout
from onnxmill.families.rope import of_layer_type, whole_head_rope
from onnxmill.families.weights import Layout, Rows, linear

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    if sliding_window(config):
        config.refuse("sliding_window")
    config.require("layer_types", [FULL] * config.size("num_hidden_layers"))
    architecture = read_architecture(config)
    return architecture, read_layout(architecture, biased=configured_biases(config))


def read_architecture(config: Config, rope: Rope | None = None) -> Architecture:
    config = config.with_defaults(**DEFAULTS)
    config.require("rope_interleaved", False)
    config.require("use_bidirectional_attention", False)
    config.require("is_causal", True)
    heads, kv_heads = head_counts(config)
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size(config),
        rope=rope or whole_head_rope(config, head_size(config)),
        scale=head_size(config) ** -0.5,
    )
    layer = Layer(attention, read_mlp(config, "intermediate_size"))
    return Architecture(
        model_type=config.get("model_type"),
        vocab_size=config.size("vocab_size"),
        context_length=config.size("max_position_embeddings"),
        hidden_size=config.size("hidden_size"),
        layers=(layer,) * config.size("num_hidden_layers"),
        tied_head=config.flag("tie_word_embeddings"),
        norm_epsilon=config.number("rms_norm_eps"),
    )


def read_mlp(config: Config, size_key: str) -> DenseMlp:
    name = str(config.with_defaults(**DEFAULTS).get("hidden_act"))
    return DenseMlp(config.size(size_key), _ACTIVATIONS.get(name) or config.refuse("hidden_act"))


def head_counts(
    config: Config, key: str = "num_attention_heads", kv_key: str = "num_key_value_heads"
) -> tuple[int, int]:
    heads = config.size(key)
    kv_heads = config.optional_size(kv_key) or heads
    if heads % kv_heads:
        raise BadInputError(
            f"In config.json, {kv_key} ({kv_heads}) must divide {key} ({heads}). Correct it."
        )
    return heads, kv_heads


def head_size(config: Config) -> int:
    heads = config.size("num_attention_heads")
    size = config.optional_size("head_dim") or config.size("hidden_size") // heads
    if not size or size % 2:
        raise BadInputError(
            f"config.json implies heads of size {size}, and RoPE turns pairs. Correct head_dim, or "
            "hidden_size and num_attention_heads."
        )
    return size


def sliding_window(config: Config) -> int | None:
    """The window, unless it is too wide for any row to reach."""
    window = config.optional_size("sliding_window")
    return window if window and window < config.size("max_position_embeddings") else None


def with_windows(plain: Architecture, config: Config, kinds: list[str]) -> Architecture:
    window = sliding_window(config)
    layers = (
        layer.with_mixer(window=window) if kind == SLIDING else layer
        for layer, kind in zip(plain.layers, kinds, strict=True)
    )
    return replace(plain, layers=tuple(layers))


def with_ropes(plain: Architecture, config: Config, kinds: list[str]) -> Architecture:
    """For a family in which each type of layer has its own RoPE."""
    size = head_size(config)
    ropes = {kind: whole_head_rope(of_layer_type(config, kind), size) for kind in kinds}
    pairs = zip(plain.layers, kinds, strict=True)
    return replace(plain, layers=tuple(one.with_mixer(rope=ropes[kind]) for one, kind in pairs))


def with_other_mixer(plain: Architecture, mixer: Mixer, kinds: list[str]) -> Architecture:
    """On every layer but those of full attention."""
    pairs = zip(plain.layers, kinds, strict=True)
    layers = (layer if kind == FULL else replace(layer, mixer=mixer) for layer, kind in pairs)
    return replace(plain, layers=tuple(layers))


def configured_biases(config: Config) -> set[str]:
    attention = {"qkv", "attention_out"} if config.flag("attention_bias") else set()
    return attention | ({"gate", "up", "down"} if config.flag("mlp_bias") else set())


def read_layout(
    architecture: Architecture, biased: Collection[str] = (), mlp: str = "mlp"
) -> Layout:
    """The weights that the model has in common with Llama. `mlp` names that module."""
    hidden = architecture.hidden_size
    layout = linear("final_norm", Rows("model.norm.weight", (hidden,)))
    for index, layer in enumerate(architecture.layers):
        modules: Modules = {}
        if architecture.input_norms:
            modules["attention_norm"] = {"input_layernorm": (hidden,)}
        if isinstance(layer.mixer, Attention):
            modules |= attention_modules(layer.mixer, hidden)
        if architecture.input_norms:
            modules["mlp_norm"] = {"post_attention_layernorm": (hidden,)}
        if dense := layer.mlp.shared if isinstance(layer.mlp, Experts) else layer.mlp:
            modules["gate"] = {f"{mlp}.gate_proj": (dense.size, hidden)}
            modules["up"] = {f"{mlp}.up_proj": (dense.size, hidden)}
            modules["down"] = {f"{mlp}.down_proj": (hidden, dense.size)}
        layout |= layer_layout(index, modules, biased)
    return layout

"""Llama 2 and 3, and SmolLM2. The other families state how they differ from it."""

from collections.abc import Collection
from dataclasses import replace

from onnxmill.errors import BadInputError
from onnxmill.families.architecture import (
    Activation,
    Architecture,
    Attention,
    DenseMlp,
    Layer,
    Rope,
)
from onnxmill.families.config import Config
from onnxmill.families.rope import whole_head_rope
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
    config.require("layer_types", ["full_attention"] * config.size("num_hidden_layers"))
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
    activation = _ACTIVATIONS.get(str(config.get("hidden_act"))) or config.refuse("hidden_act")
    layer = Layer(attention, DenseMlp(config.size("intermediate_size"), activation))
    return Architecture(
        model_type=config.get("model_type"),
        vocab_size=config.size("vocab_size"),
        context_length=config.size("max_position_embeddings"),
        hidden_size=config.size("hidden_size"),
        layers=(layer,) * config.size("num_hidden_layers"),
        tied_head=config.flag("tie_word_embeddings"),
        norm_epsilon=config.number("rms_norm_eps"),
    )


def head_counts(config: Config) -> tuple[int, int]:
    heads = config.size("num_attention_heads")
    kv_heads = config.optional_size("num_key_value_heads") or heads
    if heads % kv_heads:
        raise BadInputError(
            f"In config.json, num_key_value_heads ({kv_heads}) must divide num_attention_heads "
            f"({heads}). Correct it."
        )
    return heads, kv_heads


def head_size(config: Config) -> int:
    heads = config.size("num_attention_heads")
    return config.optional_size("head_dim") or config.size("hidden_size") // heads


def sliding_window(config: Config) -> int | None:
    """The window, unless it is too wide for any row to reach."""
    window = config.optional_size("sliding_window")
    return window if window and window < config.size("max_position_embeddings") else None


def with_windows(plain: Architecture, config: Config, by_default: Collection[int]) -> Architecture:
    """Windows as `layer_types` lists them; without that key, on the layers given."""
    count = len(plain.layers)
    windows = {"full_attention": None, "sliding_attention": sliding_window(config)}
    types = config.get("layer_types") or [
        "sliding_attention" if index in by_default else "full_attention" for index in range(count)
    ]
    if not isinstance(types, list) or len(types) != count or set(map(str, types)) - windows.keys():
        config.refuse("layer_types")
    pairs = zip(plain.layers, types, strict=True)
    return replace(plain, layers=tuple(one.with_mixer(window=windows[kind]) for one, kind in pairs))


def configured_biases(config: Config) -> set[str]:
    attention = {"qkv", "attention_out"} if config.flag("attention_bias") else set()
    return attention | ({"gate", "up", "down"} if config.flag("mlp_bias") else set())


def read_layout(architecture: Architecture, biased: Collection[str] = ()) -> Layout:
    hidden = architecture.hidden_size
    layout = linear("final_norm", Rows("model.norm.weight", (hidden,)))
    for index, layer in enumerate(architecture.layers):
        for role, shapes in _modules(layer, hidden).items():
            pieces = (layer_rows(index, module, shape) for module, shape in shapes.items())
            layout |= linear(f"layers.{index}.{role}", *pieces, bias=role in biased)
    return layout


def _modules(layer: Layer, hidden: int) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of a layer's weights, the modules that are stacked in it, with their shapes."""
    (query, key, value), mlp = layer.mixer.qkv_sizes, layer.mlp.size
    return {
        "attention_norm": {"input_layernorm": (hidden,)},
        "qkv": {
            "self_attn.q_proj": (query, hidden),
            "self_attn.k_proj": (key, hidden),
            "self_attn.v_proj": (value, hidden),
        },
        "attention_out": {"self_attn.o_proj": (hidden, query)},
        "mlp_norm": {"post_attention_layernorm": (hidden,)},
        "gate": {"mlp.gate_proj": (mlp, hidden)},
        "up": {"mlp.up_proj": (mlp, hidden)},
        "down": {"mlp.down_proj": (hidden, mlp)},
    }


def layer_rows(
    index: int, module: str, shape: tuple[int, ...], selection: range | None = None
) -> Rows:
    return Rows(f"model.layers.{index}.{module}.weight", shape, selection)

"""LFM2: short gated convolutions on most layers, and Qwen3's attention on the rest."""

from onnxmill.families import llama, qwen3
from onnxmill.families.architecture import Architecture, Convolution, Mixer
from onnxmill.families.config import Config
from onnxmill.families.modules import Modules, attention_modules, layer_layout
from onnxmill.families.weights import Layout, Rows, linear

_DEFAULTS = {
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "conv_L_cache": 3,
    "intermediate_size": 12288,
    "norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(**_DEFAULTS)
    config = config.with_defaults(
        block_ff_dim=config.get("intermediate_size"),
        tie_embedding=config.get("tie_word_embeddings"),
    )
    config.require("conv_bias", False)
    config.require("hidden_act", "silu")
    mlp = _mlp_size(config)
    as_llama = config.with_values(
        intermediate_size=mlp,
        rms_norm_eps=config.number("norm_eps"),
        tie_word_embeddings=config.flag("tie_embedding"),
    )
    plain = llama.read_architecture(as_llama).with_mixers(head_norms=True)
    listed = config.get("full_attn_idxs") is not None
    full = config.indices("full_attn_idxs", "layer numbers") if listed else config.every(1)
    convolution = Convolution(plain.hidden_size, config.size("conv_L_cache"))
    architecture = llama.with_other_mixer(plain, convolution, config.layer_types(full, "conv"))

    hidden = plain.hidden_size
    layout = linear("final_norm", Rows("model.embedding_norm.weight", (hidden,)))
    for index, layer in enumerate(architecture.layers):
        layout |= layer_layout(index, _modules(layer.mixer, hidden, mlp))
    return architecture, layout | qwen3.query_and_key_norms(architecture, "layernorm")


def _mlp_size(config: Config) -> int:
    """The config states the width of an ungated MLP with as many weights."""
    size = config.size("block_ff_dim")
    if not config.flag("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if factor := config.optional_number("block_ffn_dim_multiplier"):
        size = int(factor * size)
        size += -size % config.size("block_multiple_of")
    return size


def _modules(mixer: Mixer, hidden: int, mlp: int) -> Modules:
    modules: Modules = {
        "attention_norm": {"operator_norm": (hidden,)},
        "mlp_norm": {"ffn_norm": (hidden,)},
    }
    if isinstance(mixer, Convolution):
        modules["qkv"] = {"conv.in_proj": (3 * hidden, hidden)}
        modules["convolution"] = {"conv.conv": (hidden, 1, mixer.taps)}
        modules["attention_out"] = {"conv.out_proj": (hidden, hidden)}
    else:
        modules |= attention_modules(mixer, hidden, out="out_proj")
    return modules | {
        "gate": {"feed_forward.w1": (mlp, hidden)},
        "up": {"feed_forward.w3": (mlp, hidden)},
        "down": {"feed_forward.w2": (hidden, mlp)},
    }

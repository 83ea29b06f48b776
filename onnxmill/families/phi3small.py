"""Phi-3-small: LayerNorm, grouped QKV, gegelu, muP scaling and block-sparse attention."""

from onnxmill.families import llama
from onnxmill.families.architecture import (
    Architecture,
    Attention,
    BlockSparsity,
    DenseMlp,
    Layer,
    LongRope,
    Rope,
)
from onnxmill.families.config import Config
from onnxmill.families.modules import (
    layer_rows,
)
from onnxmill.families.rope import as_rope, frequencies, long_context_amplitude, rope_settings
from onnxmill.families.weights import Layout, Rows, linear

# What the remote config class assumes for a key that config.json leaves out.
_DEFAULTS = {
    "blocksparse_block_size": 64,
    "blocksparse_num_local_blocks": 16,
    "blocksparse_vert_stride": 8,
    "dense_attention_every_n_layers": 2,
    # Padding of the vocabulary, between and after the five special tokens.
    "dummy_token_indices": [100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352)],
    "gegelu_limit": 20.0,
    "layer_norm_epsilon": 1e-5,
    "mup_attn_multiplier": 1.0,
    "mup_embedding_multiplier": 10.0,
    "mup_use_scaling": True,
    "mup_width_multiplier": 8.0,
    "num_key_value_heads": 8,
    "rope_embedding_base": 1e6,
    "rope_position_scale": 1.0,
    "tie_word_embeddings": True,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(**_DEFAULTS)
    config.require("hidden_act", "gegelu")
    config.require("ff_dim_multiplier")
    vocab_size = config.size("vocab_size")
    dummies = config.indices("dummy_token_indices", "token ids")
    architecture = Architecture(
        model_type="phi3small",
        vocab_size=vocab_size,
        context_length=config.size("max_position_embeddings"),
        hidden_size=config.size("hidden_size"),
        layers=_read_layers(config),
        tied_head=config.flag("tie_word_embeddings"),
        norm="layer",
        norm_epsilon=config.number("layer_norm_epsilon"),
        embedding_scale=config.optional_number("mup_embedding_multiplier") or 1.0,
        logit_scale=1 / (config.optional_number("mup_width_multiplier") or 1.0),
        masked_token_ids=tuple(sorted({token for token in dummies if token < vocab_size})),
    )
    return architecture, _read_layout(architecture, config.size("ff_intermediate_size"))


def _read_layers(config: Config) -> tuple[Layer, ...]:
    heads, kv_heads = llama.head_counts(config)
    size, mup = config.size("hidden_size") // heads, config.flag("mup_use_scaling")
    scale = config.number("mup_attn_multiplier") / size if mup else size**-0.5
    attention = Attention(heads, kv_heads, size, *_read_ropes(config, size), scale=scale)
    limit = config.optional_number("gegelu_limit")
    dense = Layer(attention, DenseMlp(config.size("ff_intermediate_size"), "gegelu", limit))
    dense_every = config.optional_number("dense_attention_every_n_layers")
    return tuple(
        dense
        if dense_every and (index + 1) % dense_every == 0
        else dense.with_mixer(sparsity=_read_sparsity(config, heads))
        for index in range(config.size("num_hidden_layers"))
    )


def _read_sparsity(config: Config, heads: int) -> BlockSparsity:
    stride = config.size("blocksparse_vert_stride")
    return BlockSparsity(
        block_size=config.size("blocksparse_block_size"),
        local_blocks=config.size("blocksparse_num_local_blocks"),
        stride=stride,
        head_step=0 if config.flag("blocksparse_homo_head_pattern") else max(1, stride // heads),
    )


def _read_ropes(config: Config, head_size: int) -> tuple[Rope, LongRope | None]:
    base = config.number("rope_embedding_base")
    settings = rope_settings(config)
    if settings.get("rope_type") == "default":
        return as_rope(frequencies(base, head_size) * config.number("rope_position_scale")), None

    def scaled(regime: str, usual_amplitude: float) -> Rope:
        factors = settings.numbers(f"{regime}_factor", head_size // 2)
        stated = settings.get(f"{regime}_mscale")
        # The remote code takes zero or less to mean "not stated".
        amplitude = stated if isinstance(stated, int | float) and stated > 0 else usual_amplitude
        return as_rope(frequencies(base, head_size, factors), amplitude)

    settings.require("rope_type", "longrope", "su")
    switch = settings.size("original_max_position_embeddings")
    stretch = config.size("max_position_embeddings") / switch
    long = scaled("long", long_context_amplitude(stretch, switch))
    return scaled("short", 1.0), LongRope(switch, long)


def _read_layout(architecture: Architecture, mlp: int) -> Layout:
    hidden = architecture.hidden_size
    layout = linear("final_norm", Rows("model.final_layernorm.weight", (hidden,)), bias=True)
    for index, mixer in architecture.attentions.items():
        qkv_shape = (sum(mixer.qkv_sizes), hidden)
        roles = {
            "attention_norm": [layer_rows(index, "input_layernorm", (hidden,))],
            "qkv": [
                layer_rows(index, "self_attn.query_key_value", qkv_shape, rows)
                for rows in _ungrouped_qkv(mixer)
            ],
            "attention_out": [layer_rows(index, "self_attn.dense", (hidden, hidden))],
            "mlp_norm": [layer_rows(index, "post_attention_layernorm", (hidden,))],
            # The gate and the linear part take turns, row by row.
            "gate": [layer_rows(index, "mlp.up_proj", (2 * mlp, hidden), range(0, 2 * mlp, 2))],
            "up": [layer_rows(index, "mlp.up_proj", (2 * mlp, hidden), range(1, 2 * mlp, 2))],
            "down": [layer_rows(index, "mlp.down_proj", (hidden, mlp))],
        }
        for role, pieces in roles.items():
            layout |= linear(f"layers.{index}.{role}", *pieces, bias=True)
    return layout


def _ungrouped_qkv(mixer: Attention) -> list[range]:
    """Rows of all Q, all K, all V, in a matrix of groups: query heads, a key head, a value head."""
    size = mixer.head_size
    queries = mixer.heads // mixer.kv_heads * size
    groups = range(0, sum(mixer.qkv_sizes), queries + 2 * size)
    parts = ((0, queries), (queries, size), (queries + size, size))
    return [range(group + at, group + at + length) for at, length in parts for group in groups]

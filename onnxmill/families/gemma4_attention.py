"""Gemma 4's attention, in which the heads, RoPE and source of keys depend on the layer."""

from dataclasses import replace

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture, Attention, Rope
from onnxmill.families.config import FULL, SLIDING, Config
from onnxmill.families.modules import (
    layer_rows,
)
from onnxmill.families.rope import (
    as_rope,
    frequencies,
    of_layer_type,
    rope_settings,
    rotated_size,
    whole_head_rope,
)
from onnxmill.families.weights import Layout, Rows, linear


def read_mixers(config: Config, kinds: list[str]) -> list[Attention]:
    owners = max(0, len(kinds) - config.size_or_zero("num_kv_shared_layers"))
    last_owner = {kind: index for index, kind in enumerate(kinds[:owners])}
    if {*kinds} - last_owner.keys():
        config.refuse("num_kv_shared_layers")
    mixers = [
        _read_mixer(of_layer_type(_of_layer(config, index, kind), kind), kind)
        for index, kind in enumerate(kinds[:owners])
    ]
    read = [last_owner[kind] for kind in kinds[owners:]]
    return mixers + [replace(mixers[one], reads_layer=one, value_norm=False) for one in read]


def _of_layer(config: Config, index: int, kind: str) -> Config:
    """The Hub's files have `global_*` keys, which transformers saves as `per_layer_config`."""
    if "per_layer_config" in config.values:
        by_layer = Config(config.table("per_layer_config"))
        own = next((by_layer.table(k) for k in by_layer.values if k.zfill(9) == f"{index:09}"), {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config")
        return config.with_values(**own)
    if kind == SLIDING:
        return config
    if config.flag("attention_k_eq_v") and (
        heads := config.optional_size("num_global_key_value_heads")
    ):
        config = config.with_values(num_key_value_heads=heads)
    return config.with_values(head_dim=config.size("global_head_dim"))


def _read_mixer(config: Config, kind: str) -> Attention:
    size = llama.head_size(config)
    return Attention(
        *llama.head_counts(config),
        size,
        _read_rope(config, size),
        scale=1.0,
        window=llama.sliding_window(config) if kind == SLIDING else None,
        head_norms=True,
        value_norm=True,
    )


def _read_rope(config: Config, head_size: int) -> Rope:
    settings = rope_settings(config)
    if settings.get("rope_type") != "proportional":
        return whole_head_rope(config, head_size)
    # A whole head's frequencies, of which only the fastest turn.
    turning = frequencies(settings.number("rope_theta"), head_size)
    turning = turning[: rotated_size(config, head_size) // 2]
    return as_rope(turning / (settings.optional_number("factor") or 1))


def read_layout(architecture: Architecture, config: Config, kinds: list[str]) -> Layout:
    layout: Layout = {}
    hidden = architecture.hidden_size
    for index, mixer in architecture.attentions.items():
        (queries, keys, _), qkv = mixer.qkv_sizes, []
        for role, part, size in (("query_norm", "q", queries), ("key_norm", "k", keys)):
            if size:
                gains = layer_rows(index, f"self_attn.{part}_norm", (mixer.head_size,))
                layout |= linear(f"layers.{index}.{role}", *_turning_first(gains, mixer))
                matrix = layer_rows(index, f"self_attn.{part}_proj", (size, hidden))
                qkv += _turning_first(matrix, mixer)
        if keys:
            values = "k" if config.flag("attention_k_eq_v") and kinds[index] == FULL else "v"
            qkv.append(layer_rows(index, f"self_attn.{values}_proj", (keys, hidden)))
        layout |= linear(f"layers.{index}.qkv", *qkv, bias=config.flag("attention_bias"))
    return layout


def _turning_first(rows: Rows, mixer: Attention) -> list[Rows]:
    """Reorders each head as a `Rope` expects. Queries and keys agree, so no score changes.

    In the checkpoint, dimension i turns with i + head_size / 2, however few of them turn.
    """
    size, half = mixer.head_size, mixer.head_size // 2
    pairs = len(mixer.rope.frequencies) if mixer.rope else half
    if pairs == half:
        return [rows]
    parts = ((0, pairs), (half, half + pairs), (pairs, half), (half + pairs, size))
    heads = range(0, rows.shape[0], size)
    return [replace(rows, selection=range(at + a, at + b)) for at in heads for a, b in parts]

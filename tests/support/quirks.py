"""For each tiny model, a fault that takes one of its quirks away: `Exported` -> `Exported`."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from onnxmill.families.architecture import Attention, Experts
from onnxmill.families.config import Config
from onnxmill.families.rope import as_rope, frequencies, scaled_rope
from tests.support.tiny_configs import HEAD_SIZE, shrunken_config


def changed(**changes):
    def remove(exported):
        old = exported.architecture
        new = {key: value(old) if callable(value) else value for key, value in changes.items()}
        return replace(exported, architecture=replace(old, **new))

    return remove


def in_every_layer(part, kind, **changes):
    def change(layer):
        if not isinstance(old := getattr(layer, part), kind):
            return layer
        new = {key: value(old) if callable(value) else value for key, value in changes.items()}
        return replace(layer, **{part: replace(old, **new)})

    return changed(layers=lambda a: tuple(map(change, a.layers)))


mixers, mlps = partial(in_every_layer, "mixer", Attention), partial(in_every_layer, "mlp", object)


def rewired(change):
    return lambda exported: replace(exported, weights=change(exported.weights))


def with_pieces(suffix, change):
    return rewired(
        lambda weights: {
            name: replace(w, pieces=change(w.pieces)) if name.endswith(suffix) else w
            for name, w in weights.items()
        }
    )


def without(suffix):
    return rewired(lambda weights: {n: w for n, w in weights.items() if not n.endswith(suffix)})


def with_rows(suffix, **changes):
    return with_pieces(suffix, lambda pieces: tuple(replace(rows, **changes) for rows in pieces))


def swapped(first, second):
    return rewired(lambda weights: weights | {first: weights[second], second: weights[first]})


def both(first, second):
    return lambda exported: second(first(exported))


def reversed_taps(weights):
    weight = weights["layers.0.convolution"]
    files = SimpleNamespace(read=lambda *where: weight.checkpoint.read(*where)[..., ::-1])
    return weights | {"layers.0.convolution": replace(weight, checkpoint=files)}


def last_thirds_swapped(pieces):
    (rows,) = pieces
    size = rows.shape[0] // 3
    return tuple(replace(rows, selection=range(at, at + size)) for at in (0, 2 * size, size))


def rope_of_layer(number):
    return changed(layers=lambda a: a.with_mixers(rope=a.layers[number].mixer.rope).layers)


def rope_with(name, **settings):
    config = shrunken_config(name)
    config["rope_scaling"] = config["rope_scaling"] | settings
    return mixers(rope=scaled_rope(Config(config), HEAD_SIZE))


def plain_rope(base):
    return mixers(rope=lambda a: as_rope(frequencies(base, a.head_size)))


def sparsity(**changes):
    return mixers(sparsity=lambda a: a.sparsity and replace(a.sparsity, **changes))


def long_rope(change):
    return mixers(long_rope=lambda a: replace(a.long_rope, **change(a.long_rope)))


FULL_ATTENTION = mixers(window=None, sparsity=None)
OTHER_LAYERS = changed(layers=lambda a: a.layers[::-1])
USUAL_SCALE = mixers(scale=lambda a: a.head_size**-0.5)
SWAPPED_GATE = rewired(lambda w: w | {"layers.0.gate": w["layers.0.up"]})
SWAPPED_EXPERT_GATE = swapped("layers.1.experts.gate", "layers.1.experts.up")
UNSCALED_ROPE = mixers(rope=lambda a: replace(a.rope, amplitude=1.0))
UNSCALED_LONG_ROPE = long_rope(lambda long: {"rope": replace(long.rope, amplitude=1.0)})

QUIRKS = {
    "SmolLM2-135M-Instruct": {"rope base": plain_rope(1e4), "epsilon": changed(norm_epsilon=1e-12)},
    "Meta-Llama-3-70B": {"untied head": changed(tied_head=True)},
    "Llama-3.1-8B-Instruct": {"rope scaling": plain_rope(5e5)},
    "Llama-3.2-1B-Instruct": {"rope scaling": plain_rope(5e5)},
    "Mistral-7B-v0.1": {"window": FULL_ATTENTION},
    "Qwen2.5-0.5B": {"biases": without(".bias")},
    "Qwen3-4B": {"head norms": mixers(head_norms=False)},
    "gemma-7b": {
        "embedding scale": changed(embedding_scale=1.0),
        "1 + weight": with_rows("_norm", plus=0),
        "gelu": mlps(activation="silu"),
        "tanh form": mlps(activation="gelu"),
    },
    "gemma-2-2b-it": {
        "branch norms": changed(branch_norms=False),
        "attention softcap": mixers(softcap=None),
        "logit softcap": changed(logit_softcap=None),
        "query scalar": USUAL_SCALE,
        "alternating window": OTHER_LAYERS,
    },
    "Phi-3-mini-4k-instruct": {
        "window's last key": mixers(window=lambda a: a.window + 1),
        "fused gate": SWAPPED_GATE,
    },
    "Phi-3-mini-128k-instruct": {
        "long factors": mixers(long_rope=None),
        "short factors": mixers(rope=lambda a: as_rope(frequencies(1e4, 16), a.rope.amplitude)),
        "short amplitude": UNSCALED_ROPE,
        "long amplitude": UNSCALED_LONG_ROPE,
        "switch": long_rope(lambda long: {"switch": 39}),
    },
    "Phi-4-mini-instruct": {
        "partial rotary": mixers(
            rope=lambda a: replace(a.rope, frequencies=(*a.rope.frequencies, 0.0, 0.0)),
            long_rope=lambda a: replace(
                a.long_rope,
                rope=replace(a.long_rope.rope, frequencies=(*a.long_rope.rope.frequencies, 0, 0)),
            ),
        )
    },
    "Phi-3-small-8k-instruct": {
        "layer norm": changed(norm="rms"),
        "biases": without("down.bias"),
        "grouped qkv": with_pieces("qkv", lambda pieces: (replace(pieces[0], selection=None),)),
        "interleaved gate": SWAPPED_GATE,
        "gegelu limit": mlps(limit=None),
        "muP attention": USUAL_SCALE,
        "muP embedding": changed(embedding_scale=1.0),
        "muP logits": changed(logit_scale=1.0),
        "sparse mask": FULL_ATTENTION,
        "sparse layers": OTHER_LAYERS,
        "pattern per head": sparsity(head_step=0),
        "local blocks": sparsity(local_blocks=3),
    },
    "Phi-3-small-128k-instruct": {
        "long factors": mixers(long_rope=None),
        "long amplitude": UNSCALED_LONG_ROPE,
    },
    "SmolLM3-3B": {"layers without rope": rope_of_layer(0)},
    "granite-3.3-8b-instruct": {
        "embedding multiplier": changed(embedding_scale=1.0),
        "attention multiplier": USUAL_SCALE,
        "residual multiplier": with_rows("attention_out", times=1.0),
        "logits divided": changed(logit_scale=lambda a: 1 / a.logit_scale),
    },
    "granite-3.1-1b-a400m-instruct": {
        "experts' residual multiplier": with_rows("experts.down", times=1.0),
        "gate half first": SWAPPED_EXPERT_GATE,
        "active experts": mlps(active=lambda m: m.active - 1),
    },
    "gemma-3-1b-it": {
        "local rope base": rope_of_layer(-1),
        "1 + weight on heads": with_rows("key_norm", plus=0),
        "window pattern": FULL_ATTENTION,
    },
    "gemma-3-27b-it": {
        "scaled rope on full layers": mixers(
            rope=lambda a: a.rope if a.window else as_rope(frequencies(1e6, a.head_size))
        )
    },
    "gemma-4-E2B-it": {
        "plain norms": with_rows("mlp_norm", plus=1.0),
        "unscaled scores": USUAL_SCALE,
        "value norm": mixers(value_norm=False),
        "logit softcap": changed(logit_softcap=None),
        "layer scalar": changed(layer_scales=False),
        "proportional rope": mixers(
            rope=lambda a: a.rope if a.window else as_rope(frequencies(1e6, a.head_size // 4))
        ),
        "last owner of keys": mixers(
            reads_layer=lambda a: 0 if a.reads_layer == 1 else a.reads_layer
        ),
        "per-layer table's scale": with_rows("token_table", times=1.0),
        "per-layer share": swapped("layers.0.token_projection", "layers.1.token_projection"),
    },
    "gemma-4-26B-A4B": {
        "values from raw keys": with_pieces("1.qkv", lambda p: (*p[:-1], *p[-5:-1])),
        "router's scale": with_rows("router_norm", times=1.0),
        "scale per expert": without("router_scales"),
        "experts' own norms": swapped("layers.0.experts_out_norm", "layers.0.shared_out_norm"),
        "gelu experts": mlps(each=lambda m: replace(m.each, activation="silu")),
    },
    "ministral": {"window per layer": OTHER_LAYERS},
    "Ministral-3-3B-2512": {"yarn": plain_rope(1e6), "query growth": mixers(query_growth=None)},
    "Devstral-Small-2-24B-Instruct": {"untied head": changed(tied_head=True)},
    "OLMo-2-1124-7B": {
        "norms over all heads": both(
            mixers(joint_norms=False, head_norms=True),
            with_rows(("query_norm", "key_norm"), selection=range(HEAD_SIZE)),
        ),
        "norms after branches": swapped("layers.0.attention_out_norm", "layers.0.mlp_out_norm"),
    },
    "Olmo-3.1-32B-Instruct": {"yarn on full layers": rope_of_layer(-1), "window": FULL_ATTENTION},
    "qwen3-yarn": {
        "yarn's ramp": rope_with("qwen3-yarn", beta_slow=0.1),
        "yarn's amplitude": UNSCALED_ROPE,
    },
    "Qwen3-30B-A3B": {
        "softmax over the chosen": mlps(softmax_over_all=True),
        "experts' order": with_pieces("experts.down", lambda p: (*p[:-2], p[-1], p[-2])),
    },
    "qwen3-moe-mixed": {"softmax over all": in_every_layer("mlp", Experts, softmax_over_all=False)},
    "Mixtral-8x7B-v0.1": {"w1 is the gate": SWAPPED_EXPERT_GATE},
    "gpt-oss-20b": {
        "sinks": mixers(sinks=False),
        "alternating window": OTHER_LAYERS,
        "untruncated yarn": rope_with("gpt-oss-20b", truncate=True),
        "router's bias": without("router.bias"),
        "experts' biases": with_rows("experts.down.bias", times=0.0),
        "interleaved gate": SWAPPED_EXPERT_GATE,
        "gegelu limit": mlps(each=lambda m: replace(m.each, limit=None)),
    },
    "Qwen3.5-27B": {
        "attention's gate": mixers(gated=False),
        "partial rotary": plain_rope(1e7),
        "one plain norm": with_rows("value_norm", plus=1.0),
        "order of taps": rewired(reversed_taps),
        "strength and decay": swapped("layers.0.strength", "layers.0.decay"),
        "decay's bias": with_rows("decay.bias", times=0.0),
        "decay's rate": with_rows("decay_log", times=0.0),
    },
    "Qwen3.5-35B-A3B": {
        "shared expert": with_rows("0.down", times=0.0),
        "shared expert's gate": mlps(shared_gated=False),
    },
    "LFM2-1.2B": {
        "B, C, x": with_pieces("0.qkv", last_thirds_swapped),
        "order of taps": rewired(reversed_taps),
        "head norms": mixers(head_norms=False),
    },
}

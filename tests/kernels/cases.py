"""Calls with their right answers, for every machine to run."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from onnxmill.kernels.nodes import Activation
from tests.kernels import reference, slots
from tests.kernels.matrices import (
    ENCODINGS,
    INT4,
    Matrix,
    lossless_rows,
    near_one,
    normal,
    random_matrix,
)
from tests.kernels.paging import Cache, Row, attend_in_turns, off_ties, random_layer, random_row

# Errors that are allowed, as shares of the largest value in the result's row.
FLOAT = 5e-6
SIXTEEN_BITS = 5e-4  # the queries and the weights that meet an int8 cache
EIGHT_BITS = 0.03  # activations that are not lossless

CASES = {}  # by name, a function that makes the case
_ANSWERS = {
    "LookUp": reference.look_up,
    "Linear": reference.linear,
    "Experts": reference.experts,
    "AddNorm": reference.add_norm,
    "Convolution": reference.convolution,
    "DeltaRule": reference.delta_rule,
}


@dataclass(frozen=True)
class Case:
    run: Callable  # from a machine to the result
    expected: np.ndarray
    bound: np.ndarray | float

    def check(self, y):
        assert y.shape == self.expected.shape
        known = ~np.isnan(self.expected)
        np.testing.assert_array_equal(np.isfinite(y), known)
        excess = (abs(y - self.expected) / np.maximum(self.bound, 1e-30))[known]
        assert excess.max(initial=0) <= 1


def add(name, make, *arguments, **options):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    CASES[name] = cache(partial(make, random, *arguments, **options))


def _case(run, expected, share):
    return Case(run, expected, share * np.fmax.reduce(abs(expected), axis=1, keepdims=True))


def _one_call(operator, call, share=FLOAT):
    return _case(lambda machine: machine.run(operator, call), _ANSWERS[operator](**call), share)


def look_up(random, encoding, width, tokens=(0, 36, 15, 16, 31, 32, 5, 5)):
    matrix = random_matrix(random, encoding, 37, width)
    return _one_call("LookUp", {"tokens": np.array(tokens, "i4"), "matrix": matrix, "scale": 2.5})


def add_norm(random, width, rows=5, layer_norm=False, adds=True):
    x, residual = normal(random, 2, rows, width) + 1
    x[:1], x[1:2, -1] = 0, np.nan
    call = {"x": x, "gain": near_one(random, width), "epsilon": 0.1}
    call |= {"residual": residual} if adds else {}
    return _one_call("AddNorm", call | ({"bias": normal(random, width)} if layer_norm else {}))


def product(random, encoding, rows, inputs, outputs):
    matrix = random_matrix(random, encoding, outputs, inputs)
    x = lossless_rows(random, rows, inputs)
    return _one_call("Linear", {"x": x, "matrix": matrix, "scale": 1.0})


def gated_call(random, gate, up, rows=7, inputs=192, outputs=45):
    """With all that keeps the rows lossless: an RMS norm, and one balance for both matrices."""
    gain, balance = near_one(random, 2, inputs)
    return {
        "x": lossless_rows(random, rows, inputs) / gain / balance,
        "matrix": random_matrix(random, gate, outputs, inputs, bias=True),
        "up_matrix": random_matrix(random, up, outputs, inputs, bias=True),
        **{"gain": gain, "epsilon": 0.1, "balance": balance, "up_balance": balance},
        **{"scale": 1.25, "activation": Activation.SILU, "residual": normal(random, rows, outputs)},
    }


def gated(random, gate, up, **shape):
    return _one_call("Linear", gated_call(random, gate, up, **shape))


def layer_norm_and_balances(random, encoding, inputs, balances):
    call = gated_call(random, encoding, encoding, inputs=inputs)
    del call["balance"], call["up_balance"]
    call |= {name: near_one(random, inputs) for name in balances}
    call |= {"x": normal(random, 7, inputs) + 2, "bias": normal(random, inputs)}
    return _one_call("Linear", call, FLOAT if encoding == "fp32" else EIGHT_BITS)


def extreme_codes(random, encoding):
    """Two neighbouring products of these would saturate 16 bits."""
    matrix = random_matrix(random, encoding, 18, 256, extreme=True)
    x = reference.rotate(np.array([[1.0], [-1.0]]).repeat(256, axis=1)).astype(np.float32)
    return _one_call("Linear", {"x": x, "matrix": matrix, "scale": 1.0})


def odd_rows(random, encoding):
    """Zeros, tiny and huge values, and a NaN that must reach its own row and no other."""
    x = lossless_rows(random, 6, 192) * np.array([[0], [1e-20], [1], [1e20], [1], [1]], np.float32)
    x[2, 100] = np.nan
    matrix = random_matrix(random, encoding, 20, 192)
    return _one_call("Linear", {"x": x, "matrix": matrix, "scale": 1.0})


def activation(_, kind, limit):
    """On a sweep that an identity matrix passes on, times another sweep."""
    sweep = np.concatenate([np.linspace(-9, 9, 288), [-1e4, -200, -89, -30, 30, 89, 200, 1e4]])
    x = np.column_stack([sweep.reshape(-1, 8), np.resize([-3, 0.5, 4], (37, 8))]).astype(np.float32)
    x[0, 0] = np.nan
    gate, up = (Matrix(32, None, {"codes": w}, w) for w in np.split(np.eye(16, dtype="f4"), 2))
    call = {"x": x, "matrix": gate, "up_matrix": up, "scale": 1.0}
    case = _one_call("Linear", call | {"activation": kind, "limit": limit})
    return Case(case.run, case.expected, 1e-6 * (abs(case.expected) + 2 + limit))


def experts_call(random, gate, up, down, rows=9, width=64, size=64, count=5, **more):
    """The rows are lossless, but what `down` multiplies is not."""
    gain, balance = near_one(random, 2, width)
    shapes = {"matrix": (gate, size, width), "up_matrix": (up, size, width)}
    call = {
        name: [random_matrix(random, *shape, bias=True) for _ in range(count)]
        for name, shape in (shapes | {"down_matrix": (down, width, size)}).items()
    }
    call |= {
        "x": lossless_rows(random, rows, width) / gain / balance,
        **{"logits": 2 * normal(random, rows, count), "scales": near_one(random, count)},
        **{"gain": gain, "epsilon": 0.1, "balance": balance, "up_balance": balance},
        **{"down_balance": near_one(random, size), "residual": normal(random, rows, width)},
        **{"active": 2, "activation": Activation.SILU},
    }
    return {key: value for key, value in (call | more).items() if value is not None}


def experts(random, gate="fp32", up="fp32", down="fp32", **options):
    call = experts_call(random, gate, up, down, **options)
    return _one_call("Experts", call, FLOAT if down == "fp32" else EIGHT_BITS)


def odd_logits(random):
    """Ties, a choice that takes all, and a NaN that must reach its own row and no other."""
    logits = [[1, 1, 1, 1, 1], [0, 3, 1, 3, 3], [0, 0, 0, 0, 2], [-1e4, 0, 1e4, 0, 0]]
    logits += [[-300, -302, -301, -400, -301], [3, 2, 1, np.nan, 0]]
    return experts(random, rows=6, logits=np.float32(logits))


def _cuts(lengths):
    """Each row is prefilled in two chunks, and its last two tokens are decoded."""
    return [(length // 3, max(length - 2, 0), length - 1) for length in lengths]


def with_state(random, make_layer, **options):
    layer = make_layer(random, **options)
    expected = [_ANSWERS[layer.operator](**layer.fixed, **row) for row in layer.rows]
    run = partial(layer.run_in_turns, cuts=_cuts(layer.lengths))
    return _case(run, np.concatenate(expected), FLOAT)


def reads_another_layer(random):
    """Other queries, and only those of each row's last tokens."""
    layer, rows = layer_and_rows(random, False, window=21)
    chunks, width = [(row, 0, len(row.qkv)) for row in rows], layer["heads"] * 16
    late = [(row, end * 2 // 3, end) for row, _, end in chunks]
    queries = [normal(random, end, width) for _, _, end in chunks]

    def run(machine):
        cache = Cache(machine, layer, rows)
        cache.attend(*chunks)
        written = cache.pages.copy()
        qkv = np.concatenate([x[start:] for x, (_, start, _) in zip(queries, late, strict=True)])
        y = machine.run("PagedAttention", cache.call(*late) | {"qkv": qkv, "only_reads": 1})
        assert np.array_equal(cache.pages, written)
        return y

    expected = [
        reference.attention(np.hstack([x, row.qkv[:, width:]]), row.rope_offset, **layer)[start:]
        for x, (row, start, _) in zip(queries, late, strict=True)
    ]
    return _case(run, np.concatenate(expected), FLOAT)


def _attended(layer, rows):
    cuts = _cuts(len(row.qkv) for row in rows)
    expected = np.concatenate([reference.attention(r.qkv, r.rope_offset, **layer) for r in rows])
    run = partial(attend_in_turns, layer=layer, rows=rows, cuts=cuts)
    return _case(run, expected, SIXTEEN_BITS if "gains" in layer else FLOAT)


def layer_and_rows(random, int8, size=16, lengths=(35, 1, 16), **options):
    layer = random_layer(random, int8, size, max(lengths), **options)
    return layer, [random_row(random, layer, size, n, 11 * i) for i, n in enumerate(lengths)]


def attention(random, int8, **options):
    return _attended(*layer_and_rows(random, int8, **options))


def nan_query(random, int8):
    layer, rows = layer_and_rows(random, int8)
    rows[0].qkv[20, 3] = np.nan
    return _attended(layer, rows)


def heavy_first_token(random, int8):
    """Each later key has under 1 / 65,536 of its weight, and together they have over 1%."""
    layer = random_layer(random, int8, 16, 1100, heads=1, kv_heads=1, pairs=4, scale=1.0)
    if int8:
        layer["gains"] = np.repeat(np.float32([1 / 40, 40, 40]), 16)
        layer["steps"] = np.full(16, 1 / 40, np.float32)
    qkv = normal(random, 1100, 48) / 100
    qkv[:, 15], qkv[0, 31], qkv[1:, 47] = 1.25, 9, 4
    case = _attended(layer, [off_ties(random, layer, Row(qkv))])
    # Only the 255 keys that share its span may lose their weights, each at most half a step.
    return Case(case.run, case.expected, 4 * 255 * 0.5 / 32767 if int8 else 1e-6)


def fullest_sums(random):
    """The widest head, with every code at an end: a score takes all of 32 bits."""
    layer = random_layer(random, True, 512, 20, heads=1, kv_heads=1, scale=1e-5)
    layer |= {"cos": np.ones_like(layer["cos"]), "sin": np.zeros_like(layer["sin"])}
    layer |= {"gains": np.ones(3 * 512, np.float32)}
    turned = random.choice([-1.0, 1.0], (20, 3)) * [1, 200, 200] + [0, 0, 73]  # no sum of 0
    qkv = reference.rotate(turned.repeat(512, axis=1)).astype(np.float32)
    return _attended(layer, [Row(qkv)])


for encoding, (bits, block) in ENCODINGS.items():
    # The rotation's size is the largest power of two, up to 64, that divides the width.
    widths = [3 * block, 1088] if block else [1, 7, 22, 36, 72, 80, 96, 1088]
    for width in widths:
        add(f"{encoding}, {width} wide", product, encoding, 7, width, 37)
        if bits >= 8:
            add(f"look-up in {encoding}, {width} wide", look_up, encoding, width)
    add(f"{encoding}, gated", gated, encoding, encoding)
    add(f"{encoding}, odd rows", odd_rows, encoding)
    if bits < 32:
        add(f"{encoding}, extreme codes", extreme_codes, encoding)
for encoding in ("fp32", "int8", INT4):
    for rows, outputs in [(0, 5), (1, 1), (2, 16), (3, 32), (4, 33), (5, 64), (6, 17), (97, 70)]:
        add(f"{encoding}, {rows} rows of {outputs}", product, encoding, rows, 128, outputs)
    for balances in (["balance"], ["up_balance"], ["balance", "up_balance"]):
        name = f"{encoding}, layer norm, {' and '.join(balances)}"
        add(name, layer_norm_and_balances, encoding, 160 if encoding == INT4 else 100, balances)
for gate, up in [
    (INT4, "8-bit blocks of 32"),
    ("8-bit blocks of 64", "4-bit blocks of 64"),
    ("4-bit blocks of 16", INT4),
    ("int8", "8-bit blocks of 64"),
    ("fp32", "int8"),
]:
    add(f"gate in {gate}, up in {up}", gated, gate, up)
add("more rows than a cache holds", gated, "int8", INT4, rows=130, inputs=1536, outputs=20)
add("look-up of no tokens", look_up, "int8", 64, tokens=())
for kind in Activation:
    for limit in {Activation.GEGELU: (0.0, 2.0), Activation.SOFTCAP: (30.0,)}.get(kind, (0.0,)):
        add(f"{kind.name.lower()}, limit {limit:g}", activation, kind, limit)
for width in (3, 16, 100, 2560):
    add(f"RMS norm, {width} wide", add_norm, width)
    add(f"layer norm, {width} wide", add_norm, width, layer_norm=True)
add("norm of no rows", add_norm, 16, rows=0)
add("norm with no residual", add_norm, 100, adds=False)

_NOTHING_OPTIONAL = ("scales", "gain", "balance", "up_balance", "down_balance", "residual")
EXPERTS = {
    **{f"in {name}": dict.fromkeys(("gate", "up", "down"), name) for name in ("int8", INT4)},
    "gate and up unlike": {"gate": "4-bit blocks of 16", "up": "8-bit blocks of 64"},
    "odd sizes": {"gate": "int8", "up": "int8", "width": 72, "size": 37},
    "nothing optional": dict.fromkeys(_NOTHING_OPTIONAL),
    "layer norm": {"bias": np.linspace(-1, 1, 64, dtype=np.float32)},
    "gegelu": {"activation": Activation.GEGELU, "limit": 1.0},
    "softmax over all": {"count": 19, "width": 8, "size": 8, "softmax_over_all": 1},
    "all 17 active": {"count": 17, "active": 17, "width": 8, "size": 8},
    "one token, one active": {"rows": 1, "active": 1},
    "no tokens": {"rows": 0},
    "more rows than a cache holds": {"rows": 52, "count": 2, "width": 2112, "size": 3},
}
for name, options in EXPERTS.items():
    add(f"experts, {name}", experts, **options)
add("experts, odd logits", odd_logits)

STATES = {
    "convolution": (slots.convolution, {}),
    "convolution, gated": (slots.convolution, {"taps": 3, "gated": True, "bias": True}),
    "convolution, two taps": (slots.convolution, {"taps": 2, "channels": 530}),
    "delta rule": (slots.delta_rule, {}),
    "delta rule, steep gates": (slots.delta_rule, {"heads": (3, 3), "spread": 40, "lengths": [9]}),
    "delta rule, widest keys": (
        slots.delta_rule,
        {"heads": (1, 2), "sizes": (512, 16), "lengths": [27]},
    ),
}
for name, (make_layer, options) in STATES.items():
    add(name, with_state, make_layer, **options)


def _sparse(*numbers):
    return dict(zip(("block_size", "local_blocks", "stride", "head_step"), numbers, strict=True))


_LONG = {"lengths": (530,), "heads": 2, "kv_heads": 1}
LAYERS = {
    **{f"heads of {size}": {"size": size} for size in (7, 8, 24, 64, 80, 96, 128)},
    "heads of 256": {"size": 256, "heads": 2, "kv_heads": 1, "lengths": (19,)},
    "a KV head for each head": {"heads": 3, "kv_heads": 3},
    "seven heads to a KV head": {"heads": 7, "kv_heads": 1},
    "partial RoPE": {"size": 80, "pairs": 18},
    "head norms": {"size": 24, "norms": True},
    "softcap": {"softcap": 2.0},
    "no RoPE": {"cos": None, "sin": None},
    "sinks, and queries that grow": {"sinks": np.float32([-200, 0, 3, 9]), "period": 7},
    **{f"window of {window}": {"window": window} for window in (1, 16, 21)},
    "sparse blocks of 3": _sparse(3, 2, 4, 1),
    "sparse blocks of 8, in a window": _sparse(8, 1, 2, 1) | {"window": 27},
    "three spans": _LONG,
    "three spans, window": _LONG | {"window": 250},
    "three spans, sparse blocks of 64": _LONG | _sparse(64, 2, 7, 3),
}
for int8, kind in ((True, "int8 cache"), (False, "float cache")):
    for name, options in LAYERS.items():
        add(f"{kind}, {name}", attention, int8, **options)
    add(f"{kind}, NaN in a query", nan_query, int8)
    add(f"{kind}, heavy first token", heavy_first_token, int8)
add("int8 cache, fullest sums", fullest_sums)
add("another layer's cache", reads_another_layer)

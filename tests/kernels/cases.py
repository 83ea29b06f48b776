"""Calls with their right answers, for every machine to run."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from onnxmill.kernels.decoder import Activation
from tests.kernels import reference
from tests.kernels.matrices import (
    ENCODINGS,
    INT4,
    Matrix,
    lossless_rows,
    near_one,
    normal,
    random_matrix,
)
from tests.kernels.paging import Row, attend_in_turns, off_ties, random_layer, random_row

# Errors that are allowed, as shares of the largest value in the result's row.
FLOAT = 5e-6
SIXTEEN_BITS = 5e-4  # the queries and the weights that meet an int8 cache
EIGHT_BITS = 0.03  # activations that are not lossless

CASES = {}  # by name, a function that makes the case
_ANSWERS = {"LookUp": reference.look_up, "Linear": reference.linear, "AddNorm": reference.add_norm}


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


def add_norm(random, width, rows=5, layer_norm=False):
    x, residual = normal(random, 2, rows, width) + 1
    x[:1], x[1:2, -1] = 0, np.nan
    call = {"x": x, "residual": residual, "gain": near_one(random, width), "epsilon": 0.1}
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


def _attended(layer, rows):
    """Each row is prefilled in two chunks, and its last two tokens are decoded."""
    lengths = (len(row.qkv) for row in rows)
    cuts = [(length // 3, max(length - 2, 0), length - 1) for length in lengths]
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

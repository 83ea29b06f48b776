"""Calls that are wrong in one known way, and calls that are damaged at random."""

import numpy as np
import pytest

from onnxmill.kernels.nodes import Activation
from tests.kernels import slots
from tests.kernels.cases import experts_call, gated_call, layer_and_rows
from tests.kernels.machines import INPUTS, Refused
from tests.kernels.matrices import ENCODINGS, near_one, normal, random_matrix
from tests.kernels.paging import Cache

_INT32, _INT64 = np.iinfo(np.int32), np.iinfo(np.int64)


def sound_call(machine, operator, random, encoding="int8", int8=True):
    """With every optional input and attribute."""
    match operator:
        case "LookUp":
            table = random_matrix(random, encoding, 20, 64)
            return machine.packed({"tokens": np.int32([3, 19]), "matrix": table, "scale": 1.0})
        case "Linear":
            call = gated_call(random, encoding, encoding, inputs=64, outputs=20)
            return machine.packed(call | {"bias": normal(random, 64), "limit": 1.0})
        case "Experts":
            call = experts_call(random, encoding, encoding, "int8", rows=7, size=20, count=3)
            more = {"bias": normal(random, 64), "limit": 1.0, "softmax_over_all": 1}
            return machine.packed(call | more)
        case "Convolution" | "DeltaRule":
            is_delta = operator == "DeltaRule"
            layer = slots.delta_rule(random) if is_delta else slots.convolution(random, bias=True)
            call = layer.call(layer.new_states(), (0, 10, 15), (2, 0, 3))
            return call if is_delta else call | {"gated": 0}
        case "AddNorm":
            (x, residual), (gain, bias) = normal(random, 2, 3, 20), near_one(random, 2, 20)
            return {"x": x, "residual": residual, "gain": gain, "bias": bias, "epsilon": 0.1}
        case "PagedAttention":
            more = {"window": 20, "block_size": 4, "local_blocks": 2, "stride": 2, "head_step": 1}
            more |= {"sinks": normal(random, 4), "period": 7, "only_reads": 0}
            layer, (first, second) = layer_and_rows(random, int8, 24, (35, 3), norms=True, **more)
            return Cache(machine, layer, [first, second]).call((first, 30, 35), (second, 0, 3))


def check_refusals(machine, operator, complaint, damages):
    """A damage maps some of a sound call's keys to new values, or to functions of the old ones."""
    for damage in damages:
        call = sound_call(machine, operator, np.random.default_rng(0))
        call |= {key: new(call[key]) if callable(new) else new for key, new in damage.items()}
        with pytest.raises(Refused, match=complaint):
            machine.run(operator, call)
        assert (call.get("cache", np.uint8(0xFF)) == 0xFF).all(), "a refused call wrote a page"
        assert np.isnan(call.get("states", np.nan)).all(), "a refused call wrote a state"


def _narrower(x):
    return np.ascontiguousarray(x[..., :-1])


def _shorter(x):
    return x[:-1]


def _with(index, value):
    def change(x):
        x[index] = value
        return x

    return change


def _chunk(*numbers):
    return {"chunks": _with(0, numbers)}


_NO_MATRIX = [
    *({"matrix": offset} for offset in (-64, 4, 64, 1 << 20, _INT64.max, _INT64.min)),
    *({"weights": _with(np.s_[:], byte)} for byte in (0, 1, 255)),
    *({"weights": lambda x, end=end: x[:end]} for end in (0, 63, -64)),
]
_NO_ACTIVATION = [{"activation": -1}, {"activation": len(Activation)}]
_WRONG_CHUNKS = {
    "not four numbers": [{"chunks": _narrower}],
    "length is out of range": [_chunk(0, 30, 0, 0), _chunk(-5, 30, 0, 0), _chunk(5, -1, 0, 0)],
    "do not add up": [_chunk(4, 30, 0, 0), _chunk(6, 30, 0, 0), {"chunks": lambda x: x[:0]}],
}
_WRONG_SLOTS = _WRONG_CHUNKS | {
    "does not fit in a slot": [
        *({"offset": n} for n in (-1, 34, _INT64.max)),
        {"states": lambda x: np.ascontiguousarray(x[:, :-18])},
        {"states": lambda x: x[:0]},
    ],
    "not one for each chunk": [{"slots": _shorter}],
    "not in the states": [{"slots": _with(1, n)} for n in (-1, 4, _INT32.max)],
    "two chunks have one slot": [{"slots": _with(1, 3)}],
}
_WRONG = {
    "LookUp": {
        "no table of 8 bits or more": _NO_MATRIX,
        "token is not in the table": [{"tokens": _with(1, n)} for n in (-1, 20, _INT32.max)],
    },
    "Linear": {
        "no whole matrix": [*_NO_MATRIX, {"up_matrix": 64}, {"up_matrix": -64}],
        "x does not fit": [{"x": _narrower}, {"x": lambda x: x[:, :0]}],
        "not as wide as x": [{key: _shorter} for key in ("gain", "bias", "balance", "up_balance")],
        "residual is not": [{"residual": _narrower}, {"residual": _shorter}],
        "activation is unknown": _NO_ACTIVATION,
    },
    "Experts": {
        "no whole matrix": [*_NO_MATRIX, {"up_matrix": 64}, {"down_matrix": -64}],
        "do not fit each other": [
            {"down_matrix": 0},
            {"weights": lambda x: _with(5, 2)(x.view(np.int64)).view(np.uint8)},  # fewer gates
        ],
        "active experts is out of range": [{"active": n} for n in (0, 4, _INT64.min)],
        "x does not fit": [{"x": _narrower}],
        "one for each expert": [{"logits": _narrower}, {"logits": _shorter}, {"scales": _shorter}],
        "not as wide as its rows": [
            {key: _shorter} for key in ("gain", "bias", "balance", "up_balance", "down_balance")
        ],
        "residual is not": [{"residual": _narrower}, {"residual": _shorter}],
        "activation is unknown": _NO_ACTIVATION,
    },
    "Convolution": {
        **_WRONG_SLOTS,
        "x does not fit": [{"x": _narrower}, {"gated": 1}, {"kernel": lambda x: x[:0]}],
        "one for each channel": [{"bias": _shorter}],
        "activation is unknown": _NO_ACTIVATION,
    },
    "DeltaRule": {
        **_WRONG_SLOTS,
        "do not divide": [*({"key_heads": n} for n in (0, 3, _INT64.max)), {"decay_log": _shorter}],
        "whole heads": [
            *({"key_size": n} for n in (0, 9, _INT64.max)),
            *({"qkv": _narrower}, {"gain": _shorter}),
            {"key_size": 513, "qkv": np.zeros((8, 4 * (513 + 21)), np.float32)},
        ],
        "not one for each head": [
            {key: to} for key in ("strength", "decay") for to in (_narrower, _shorter)
        ],
    },
    "AddNorm": {
        "residual is not": [{"residual": _narrower}, {"residual": _shorter}],
        "not as wide as x": [{"gain": _shorter}, {"gain": lambda x: x[:0]}, {"bias": _shorter}],
    },
    "PagedAttention": {
        **_WRONG_CHUNKS,
        "do not divide": [{"kv_heads": n} for n in (0, 3, 8)] + [{"heads": _INT64.max - 1}],
        "whole heads": [{"qkv": _narrower}, {"qkv": np.zeros((8, 8 * 513), np.float32)}],
        "rotary tables do not fit": [
            {"sin": _shorter},
            {"sin": _narrower},
            dict.fromkeys(("cos", "sin"), np.zeros((99, 13), np.float32)),
        ],
        "not as wide as a head": [{f"{key}_norm": _shorter} for key in ("query", "key", "value")],
        "sinks are not": [{"sinks": _shorter}],
        "growth has no period": [{"period": 0}, {"period": _INT64.min}],
        "longer than the queries' growth": [{"growth": _shorter}, {"period": 6}],
        "scales do not fit": [{key: to} for key in ("gains", "steps") for to in (_shorter, None)],
        "pattern is out of range": [
            {key: n}
            for key in ("window", "block_size", "local_blocks", "stride", "head_step")
            for n in (-1, 1 << 31)
        ],
        "no stride": [{"stride": 0}],
        "does not fit in a page": [
            *({"offset": n} for n in (-1, _INT64.max)),
            {"cache": lambda x: np.ascontiguousarray(x[:, : x.shape[1] * 4 // 7 - 1])},
            {"cache": lambda x: x[:0]},
        ],
        "page is not in the cache": [{"pages": _with(3, n)} for n in (-1, 4, _INT32.max)],
        "too few pages": [
            *(_chunk(5, 30, first, 0) for first in (-1, 2, _INT32.max)),
            *(_chunk(5, past, 0, 0) for past in (60, _INT32.max)),
            {"pages": _shorter},
        ],
        "longer than the rotary": [_chunk(5, 30, 0, offset) for offset in (-1, 51, _INT32.max)],
    },
}
# The operator, a part of its error, and the damages that each call for it.
REFUSALS = [(operator, *wrong) for operator, table in _WRONG.items() for wrong in table.items()]


def fuzzed_call(machine, random):
    operator = str(random.choice([*INPUTS, "Linear", *3 * ["PagedAttention"]]))
    call = sound_call(machine, operator, random, random.choice([*ENCODINGS]), random.random() < 0.5)
    # Most crashes would come of whole numbers, so they are chosen more often.
    whole = ("weights", "chunks", "pages", "slots", "tokens")
    keys = [*call, *4 * [key for key in whole if key in call]]
    for key in random.choice(keys, random.integers(1, 3)):
        call[key] = _fuzzed(call[key], random)
    return operator, call


def _fuzzed(value, random):
    if isinstance(value, float):
        return float(random.choice([0, -1, 1e-45, 3e38, np.inf, np.nan]))
    if isinstance(value, int):
        return _nearby_or_extreme(value, _INT64, random)
    if not value.size or random.random() < 0.3:
        sizes = [max(n + random.choice([0, 0, -1, 1, -n, n]), 0) for n in value.shape]
        return np.resize(value, sizes)
    value = value.copy()
    flat = value.reshape(-1)
    if value.dtype == np.uint8 and value.ndim == 1 and value.size >= 64:
        flat = flat[:48].view(np.int64)  # the first matrix's header
    at = random.integers(flat.size)
    if flat.dtype == np.float32:
        flat[at] = _fuzzed(0.0, random)
    else:
        flat[at] = _nearby_or_extreme(int(flat[at]), np.iinfo(flat.dtype), random)
    return value


def _nearby_or_extreme(number, limits, random):
    nearby = [number + step for step in (-16, -2, -1, 1, 2, 16)] + [number // 2, number * 2, 0]
    choices = [*nearby, *nearby, -1, 1 << 24, _INT32.max, limits.min, limits.max]
    return min(max(choices[random.integers(len(choices))], limits.min), limits.max)

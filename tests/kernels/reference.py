"""What each operator should give: the stock graphs' mathematics, plainly and in float64."""

import math

import numpy as np

from onnxmill.kernels.nodes import Activation
from onnxmill.quantize.rotation import hadamard


def rotate(x):
    signs = np.sign(hadamard(x.shape[-1])).astype(np.float64)
    return (x.reshape(-1, len(signs)) @ signs).reshape(x.shape) / math.sqrt(len(signs))


def norm(x, gain, bias, epsilon):
    x = x.astype(np.float64)
    if gain is None:
        return x
    if bias is not None:
        x = x - x.mean(axis=-1, keepdims=True)
    x = x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon) * gain
    return x if bias is None else x + bias


def look_up(tokens, matrix, scale):
    return matrix.weights[tokens] * scale


def add_norm(x, gain, epsilon, residual=0, bias=None):
    return residual + norm(x, gain, bias, epsilon)


def linear(x, matrix, scale, activation=Activation.IDENTITY, limit=0, **given):
    x = norm(x, given.get("gain"), given.get("bias"), given.get("epsilon"))
    y = _activate(scale * _product(x * given.get("balance", 1), matrix), activation, limit)
    if "up_matrix" in given:
        up = _product(x * given.get("up_balance", 1), given["up_matrix"])
        if activation == Activation.GEGELU:
            up = (np.clip(up, -limit, limit) if limit else up) + 1
        y *= up
    return y + given.get("residual", 0)


def _product(x, matrix):
    return x @ matrix.weights.T + matrix.parts.get("bias", 0)


def _activate(x, activation, limit):
    match activation:
        case Activation.IDENTITY:
            return x
        case Activation.SILU:
            return x * _sigmoid(x)
        case Activation.GELU:
            return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
        case Activation.GELU_TANH:
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        case Activation.GEGELU:
            x = np.minimum(x, limit) if limit else x
            return x * _sigmoid(1.702 * x)
        case Activation.SOFTCAP:
            return limit * np.tanh(x / limit)
        case Activation.SIGMOID:
            return _sigmoid(x)


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def split_heads(qkv, rope_offset, heads, kv_heads, **given):
    """One row's queries, keys and values, each [heads, tokens, size], before any rounding."""
    x = qkv.reshape(len(qkv), heads + 2 * kv_heads, -1).swapaxes(0, 1)
    query, key, value = np.split(x, [heads, heads + kv_heads])
    tables = (given.get(name, np.empty((rope_offset + len(qkv), 0))) for name in ("cos", "sin"))
    cos, sin = (table[rope_offset : rope_offset + len(qkv)] for table in tables)
    value = norm(value, given.get("value_norm"), None, given.get("epsilon"))

    def turn(x, gain):
        x, pairs = norm(x, gain, None, given.get("epsilon")), cos.shape[1]
        first, second, rest = np.split(x, [pairs, 2 * pairs], axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], 2)

    x = np.concatenate(
        [turn(query, given.get("query_norm")), turn(key, given.get("key_norm")), value]
    )
    if "gains" in given:
        x = rotate(x * given["gains"].reshape(len(x), 1, -1))
    return np.split(x, [heads, heads + kv_heads])


def cache_steps(x):
    """Each head of each token has its own."""
    return np.maximum(abs(x).max(axis=-1, keepdims=True), 1e-30) / 127


def attention(qkv, rope_offset, **given):
    """Of one whole row, with no cache and no pages."""
    query, *cached = split_heads(qkv, rope_offset, **given)
    if "gains" in given:
        cached = [np.rint(x / cache_steps(x)) * cache_steps(x) for x in cached]
    key, value = (x.repeat(len(query) // len(x), axis=0) for x in cached)
    scores = query @ key.swapaxes(1, 2) * given["scale"]
    if "growth" in given:
        scores *= given["growth"][np.arange(len(qkv)) // given["period"], None]
    if cap := given.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    scores = np.where(_visible(len(qkv), **given), scores, -np.inf)
    sinks = np.reshape(given.get("sinks", -np.inf), (-1, 1, 1))
    top = np.maximum(scores.max(axis=2, keepdims=True), sinks)
    weights = np.exp(scores - top)
    y = weights @ value / (weights.sum(axis=2, keepdims=True) + np.exp(sinks - top))
    if "steps" in given:
        y = rotate(y * given["steps"].reshape(len(y), 1, -1))
    return y.swapaxes(0, 1).reshape(len(qkv), -1)


def _visible(length, heads, window=math.inf, block_size=None, **given):
    head, query, key = np.ogrid[:heads, :length, :length]
    visible = (key <= query) & (query - key < window)
    if not block_size:
        return visible
    local = query // block_size - key // block_size < given["local_blocks"]
    vertical = (key // block_size + head * given["head_step"] + 1) % given["stride"] == 0
    return visible & (local | vertical)


def route(logits, active, softmax_over_all=0, scales=1, **_):
    """[tokens, experts]: each one's share, which is 0 unless it is chosen."""
    ranks = np.argsort(-logits, axis=1, kind="stable").argsort(axis=1)
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    chosen = powers * (ranks < active)
    return chosen / (powers if softmax_over_all else chosen).sum(axis=1, keepdims=True) * scales


def experts(matrix, up_matrix, down_matrix, residual=0, linear=linear, **given):
    """Every expert on every token."""
    names = ("x", "gain", "bias", "epsilon", "balance", "up_balance", "activation", "limit")
    inner = {name: given[name] for name in names if name in given}
    outer = {"balance": given["down_balance"]} if "down_balance" in given else {}
    y = residual
    for shares, gate, up, down in zip(
        route(**given).T, matrix, up_matrix, down_matrix, strict=True
    ):
        x = linear(matrix=gate, up_matrix=up, scale=1.0, **inner)
        y = y + shares[:, None] * linear(x=x, matrix=down, scale=1.0, **outer)
    return y


def convolution(x, kernel, gated=0, bias=0, activation=Activation.IDENTITY):
    """Of one whole row."""
    before, after, x = np.split(x.astype(np.float64), 3, axis=1) if gated else (1.0, 1, x)
    inputs = np.pad(before * x.astype(np.float64), ((len(kernel) - 1, 0), (0, 0)))
    y = sum(weights * inputs[tap : tap + len(x)] for tap, weights in enumerate(kernel))
    return after * _activate(y + bias, activation, 0)


def delta_rule(qkv, strength, decay, decay_log, gain, key_heads, key_size, epsilon):
    """Of one whole row."""
    heads, keys = len(decay_log), key_heads * key_size
    *turned, values = np.split(qkv.astype(np.float64), [keys, 2 * keys], axis=1)
    turned = (x.reshape(len(x), key_heads, -1).repeat(heads // key_heads, axis=1) for x in turned)
    queries, keys = (x / np.sqrt((x**2).sum(axis=2, keepdims=True) + 1e-6) for x in turned)
    kept = np.exp(-np.exp(decay_log) * np.logaddexp(0, decay.astype(np.float64)))
    strength = _sigmoid(strength.astype(np.float64))
    state, results = np.zeros((heads, key_size, len(gain))), []
    for i, value in enumerate(values.reshape(len(qkv), heads, -1)):
        state *= kept[i, :, None, None]
        change = strength[i, :, None] * (value - np.einsum("hkv,hk->hv", state, keys[i]))
        state += keys[i, :, :, None] * change[:, None]
        results.append(np.einsum("hkv,hk->hv", state, queries[i]) / math.sqrt(key_size))
    return norm(np.array(results), gain, None, epsilon).reshape(len(qkv), -1)

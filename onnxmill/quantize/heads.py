"""Rounds queries and keys for the sake of their scores.

A key's error counts only as far as queries point its way, and the reverse. Both keep to few
directions of a head. So GPTQ's idea serves along the outputs too: a head's rows are rounded a few
at a time, and the later ones make up for the errors of the earlier.
"""

from collections.abc import Sequence

import numpy as np

from onnxmill.quantize.blocks import Blocks, BlockScheme
from onnxmill.quantize.gptq import Factor, quantize_gptq
from onnxmill.quantize.rotation import Floats, rotate, turned

_ROUNDS = 8  # A round for each row would gain a tenth more.
_FARTHEST = 1024  # from a query to its key, in tokens
# What all keys share moves all scores alike. But a sink's key lacks it, so some of it counts.
_IGNORED_SHARE_OF_MEAN = 0.7
_SHRINKAGE, _DAMPING = 0.1, 0.001
_SMALLEST_MOMENT = 1e-20


def score_moments(query: Floats, key: Floats, frequencies: Sequence[float]) -> Floats:
    """[heads + KV heads, size, size]: what an error in each query head and key head meets.

    Both are [tokens, their heads, size], before RoPE.
    """
    _, kv_heads, size = key.shape
    group = query.shape[1] // kv_heads
    distances = _FARTHEST ** np.random.default_rng(0).random((len(key), 1, 1))
    angles = distances * np.array(frequencies)
    query, key = (x.astype(np.float32) for x in (turned(query, angles), turned(key, -angles)))
    key -= _IGNORED_SHARE_OF_MEAN * key.mean(axis=0)
    keys, queries = (x.transpose(1, 2, 0) @ x.transpose(1, 0, 2) for x in (key, query))
    by_group = queries.reshape(kv_heads, group, size, size).sum(axis=1)
    return np.concatenate([np.repeat(keys, group, axis=0), by_group])


def quantize_heads(
    weight: Floats, inputs: Factor, scheme: BlockScheme, moments: Floats, draft: bool = False
) -> Blocks:
    """As `quantize_gptq`. The first outputs are the heads that `moments` describes."""
    heads, size, _ = moments.shape
    # The rows that matter most go first, with the most left to help them.
    order = np.argsort(-moments.diagonal(axis1=1, axis2=2), kind="stable")
    upper = np.stack([_upper(one[np.ix_(by, by)]) for one, by in zip(moments, order, strict=True)])
    rows = order + size * np.arange(heads)[:, None]  # of `weight`

    errors = np.empty((heads, size, weight.shape[1]), np.float32)
    parts, places = [quantize_gptq(weight[rows.size :], inputs, scheme, draft)], []
    for start in range(0, size, count := -(-size // _ROUNDS)):
        now = slice(start, start + count)
        shares = upper[:, :start, now] @ np.linalg.inv(upper[:, now, now])
        exact = weight[rows[:, now]]
        wanted = exact + shares.mT @ errors[:, :start]
        parts.append(quantize_gptq(np.concatenate(wanted), inputs, scheme, draft))
        errors[:, now] = exact - rotate(parts[-1].values()).reshape(exact.shape)
        places.append(rows[:, now].ravel())
    home = np.argsort(np.concatenate([np.arange(rows.size, len(weight)), *places]))
    return Blocks._make(array[home] for array in Blocks.joined(parts))


def _upper(moments: Floats) -> Floats:
    """R, where R Rᵀ is the damped moments."""
    diagonal = moments.diagonal().astype(np.float64)
    damping = _SHRINKAGE * diagonal + _DAMPING * max(diagonal.mean(), _SMALLEST_MOMENT)
    return np.linalg.cholesky((moments + np.diag(damping))[::-1, ::-1])[::-1, ::-1].astype(
        np.float32
    )

"""The block-diagonal Hadamard rotation that comes before all rounding.

It spreads an outlier over its block, so that one scale suits all values. The matrix is its own
inverse: turning both a layer's input and its weights leaves their product unchanged.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

_LARGEST_BLOCK = 64
_MOST_IMBALANCE = 4
_STRIP = 32


@cache
def hadamard(width: int) -> Floats:
    """The block for rows of this width: the largest power of two, up to 64, that divides it."""
    size = math.gcd(width, _LARGEST_BLOCK)
    indices = np.arange(size)
    odd = np.bitwise_count(indices[:, None] & indices) % 2
    block = (np.where(odd, -1, 1) / math.sqrt(size)).astype(np.float32)
    block.flags.writeable = False
    return block


def rotate(rows: Floats) -> Floats:
    block = hadamard(rows.shape[-1])
    return (rows.reshape(-1, len(block)) @ block).reshape(rows.shape)


def transposed(matrix: Floats) -> Floats:
    """A copy in row order. By strips, which stay in the CPU's cache, it is several times faster."""
    result = np.empty(matrix.shape[::-1], np.float32)
    for start in range(0, len(matrix), _STRIP):
        result[:, start : start + _STRIP] = matrix[start : start + _STRIP].T
    return result


def turned(heads: Floats, angles: NDArray[np.floating]) -> Floats:
    """RoPE on [tokens, heads, head size]. The last axis of `angles` has one for each pair."""
    pairs = angles.shape[-1]
    first, second, rest = np.split(heads, [pairs, 2 * pairs], axis=2)
    points = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([points.real, points.imag, rest], axis=2)


def balance_for(weights: Iterable[Floats]) -> Floats:
    """Dividing these [outputs, inputs] by it gives every input's weights the same norm.

    Rotation mixes neighbouring inputs, and heavy ones would set the step for the light ones.
    """
    norms = np.sqrt(sum(np.einsum("oi,oi->i", weight, weight) for weight in weights))
    typical = max(np.median(norms), np.finfo(np.float32).tiny)
    balance = np.clip(norms, typical / _MOST_IMBALANCE, typical * _MOST_IMBALANCE) / typical
    return np.asarray(balance, np.float16).astype(np.float32)  # as it is stored

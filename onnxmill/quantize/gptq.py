"""GPTQ: round a matrix column by column, and let the later columns make up for each error.

With the inputs' second moments H = R Rᵀ and R upper triangular, a row's output error is |Rᵀ e|²
for weight errors e. Its term j depends on e₀ … eⱼ alone, so each code in turn can minimize it.
Arrays here are [inputs, outputs], so that one input's weights lie together.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from onnxmill.quantize.blocks import Blocks, BlockScheme, scales_for, span, unit_for
from onnxmill.quantize.refinement import refine
from onnxmill.quantize.rotation import Floats, hadamard, rotate, transposed

# Other text has other correlations between the inputs, so the measured ones are discounted.
_SHRINKAGE = 0.3
_DAMPINGS = (0.01, 0.1, 1.0, 10.0)  # shares of the mean diagonal, tried in turn
_CANDIDATES = 12  # more gain under 1%
_CANDIDATES_IF_SHORT = 20  # in blocks of 16, where a lucky step saves more
_SMALLEST_MOMENT = 1e-20  # for inputs that are all zero
_PANEL = 256  # inputs that take all earlier errors in one large product
_OUTPUTS_AT_ONCE = 1024  # keeps a block's candidates in the CPU's cache
_DRAFTS_AT_ONCE = 4  # times as many, since they have one candidate
_STEP_HEADROOM = 1.5  # errors that are pushed forward widen the later blocks


class Factor(NamedTuple):
    """R, for rotated inputs taken in `order`."""

    order: NDArray[np.intp]
    upper: Floats

    def solve(self, rows: Floats) -> Floats:
        """`rows` times the inverse of the damped H. Both are [outputs, inputs], unrotated."""
        columns: NDArray[Any] = rotate(rows)[:, self.order].T
        for way in ("N", "T"):
            columns = linalg.solve_triangular(self.upper, columns, way, check_finite=False)
        return rotate(columns.T[:, np.argsort(self.order)])


def factor(moments: Floats, shrinkage: float = _SHRINKAGE) -> Factor:
    """From H, [inputs, inputs]. The liveliest inputs go first, with the most left to help them.

    Rotation evens out each of its blocks, so those move whole, and keep their rounding blocks.
    """
    width, size = len(moments), len(hadamard(len(moments)))
    energies = moments.diagonal().reshape(-1, size).sum(axis=1)
    order = np.arange(width).reshape(-1, size)[np.argsort(-energies, kind="stable")].ravel()
    mean = max(moments.diagonal().mean(), _SMALLEST_MOMENT)
    for damping in _DAMPINGS:
        damped = moments.copy()
        damped[np.diag_indices(width)] += shrinkage * moments.diagonal() + damping * mean
        damped = rotate(damped)
        damped = transposed(damped)
        damped = rotate(damped)
        # Reversed, so that Cholesky's lower triangle is our upper one.
        damped = damped[np.ix_(order[::-1], order[::-1])]
        try:
            lower = linalg.cholesky(damped.T, lower=True, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            continue
        return Factor(order, transposed(lower.T[::-1, ::-1]))
    raise ValueError("these are not the second moments of any inputs")


def quantize_gptq(
    weight: Floats, inputs: Factor, scheme: BlockScheme, draft: bool = False
) -> Blocks:
    """Rotate and round [outputs, inputs]. Each block keeps the best of several steps, and a second
    sweep refines them. A `draft` does neither, and with 8 bits neither would be noticed."""
    draft = draft or scheme.bits == 8
    at_once = _OUTPUTS_AT_ONCE * (_DRAFTS_AT_ONCE if draft else 1)
    codes, zeros, scales, units = Blocks.joined(
        _round_outputs(rows.T[inputs.order], inputs.upper, scheme, draft)
        for rows in map(rotate, np.array_split(weight, -(-len(weight) // at_once)))
    )
    home = np.argsort(inputs.order[:: scheme.block_size])
    return Blocks(codes[:, home], zeros[:, home], scales[:, home], units)


def _candidate_levels(scheme: BlockScheme) -> Floats:
    """How many levels a block's span may be stretched over. Past the top, it is clipped."""
    least, count = (-2.6, _CANDIDATES_IF_SHORT) if scheme.block_size < 32 else (-1.5, _CANDIDATES)
    return scheme.top + np.linspace(least, 2.1, count, dtype=np.float32)[:, None]


def _round_outputs(weights: Floats, upper: Floats, scheme: BlockScheme, draft: bool) -> Blocks:
    levels = np.full((1, 1), scheme.top, np.float32) if draft else _candidate_levels(scheme)
    (width, outputs), size = weights.shape, scheme.block_size
    low, high = span(weights.reshape(-1, size, outputs), axis=1)
    units = unit_for(_STEP_HEADROOM * (high - low).max(axis=0) / scheme.top)
    codes = np.empty((width // size, size, outputs), np.uint8)
    zeros, scales = np.empty((2, width // size, outputs), np.uint8)
    errors, misses = np.empty((2, width, outputs), np.float32)  # e, and Rᵀ e

    for number, start in enumerate(range(0, width, size)):
        block, panel = slice(start, start + size), start - start % _PANEL
        if start == panel:
            from_earlier_panels = upper[:panel, panel : panel + _PANEL].T @ errors[:panel]
        pushed = upper[panel:start, block].T @ errors[panel:start]
        pushed += from_earlier_panels[start - panel : start - panel + size]
        # The block's best values, given all that is rounded already.
        wanted = weights[block] + np.linalg.inv(upper[block, block].T) @ pushed
        centred, zeros[number], scales[number] = _round_block(
            wanted, upper[block, block], units, scheme.top, levels
        )
        codes[number] = centred + zeros[number]
        errors[block] = weights[block] - centred * (scales[number] * units)
        if not draft:
            misses[block] = pushed + upper[block, block].T @ errors[block]
    blocks = Blocks(codes.transpose(2, 0, 1), zeros.T, scales.T, units[:, None])
    if not draft:
        refine(blocks, misses, upper, scheme.top)
    return blocks


def _round_block(
    wanted: Floats, upper: Floats, units: Floats, top: int, levels: Floats
) -> tuple[Floats, Floats, Floats]:
    """Codes less their zero points, zero points and scales, for `wanted` [block size, outputs].

    Every candidate step is taken through the whole block. Judging them by plain rounding would
    be cheaper, but the errors that are pushed forward change which one is best.
    """
    low, high = span(wanted, axis=0)
    scales = scales_for((high - low) / levels, units)  # [candidates, outputs]
    steps = scales * units
    zeros = np.clip(np.rint((top - (low + high) / steps) / 2), 0, top)
    lowest, highest, per_step = -zeros, top - zeros, 1 / steps

    shares = (upper / upper.diagonal()).T.copy()  # [j, i]: how much of error i code j takes up
    aims, importance = shares @ wanted, upper.diagonal() ** 2
    centred = np.empty((len(wanted), *steps.shape), np.float32)
    loss = np.zeros_like(steps)
    for j, code in enumerate(centred):
        aim = aims[j] * per_step
        aim -= (shares[j, :j] @ centred[:j].reshape(j, steps.size)).reshape(steps.shape)
        np.minimum(np.maximum(np.rint(aim, out=code), lowest, out=code), highest, out=code)
        aim -= code
        aim *= aim
        aim *= importance[j]
        loss += aim
    best = ((loss * scales**2).argmin(axis=0), np.arange(len(units)))
    return centred[:, *best], zeros[best], scales[best]

"""A second sweep over what GPTQ rounded, now that each input's error can see the later ones too.

Arrays are [inputs, outputs], and R is the factor that `gptq` describes.
"""

import numpy as np

from onnxmill.quantize.blocks import LARGEST_SCALE, Blocks
from onnxmill.quantize.rotation import Floats, hadamard

_MOVES = 2  # for each output in a panel; about one code in 80 is better off a level away


def refine(blocks: Blocks, misses: Floats, upper: Floats, top: int) -> None:
    """Changes `blocks` in place, and only where that lowers |Rᵀ e|². `misses` is Rᵀ e."""
    outputs, _, size = blocks.codes.shape
    width, units = len(hadamard(len(upper))), blocks.units[:, 0]
    for start in range(0, len(upper), width):
        rows = upper[start : start + width, start:]
        moments, pulls = rows @ rows.T, rows @ misses[start:]  # H within the panel, and H e
        own = slice(start // size, (start + width) // size)
        # [blocks, block size, outputs], and [blocks, 1, outputs]
        codes = blocks.codes[:, own].transpose(1, 2, 0).astype(np.float32, order="C")
        zeros, scales = (
            one[:, own].T[:, None].astype(np.float32, order="C")
            for one in (blocks.zeros, blocks.scales)
        )
        before = (codes - zeros) * scales
        steps = np.repeat(scales[:, 0] * units, size, axis=0)
        for _ in range(_MOVES):
            _move_best_code(codes.reshape(width, outputs), steps, pulls, moments, top)
        _refit_scales((codes - zeros) * units, scales[:, 0], pulls, moments)
        moved = ((codes - zeros) * scales - before) * units
        misses[start:] -= rows.T @ moved.reshape(width, outputs)
        blocks.codes[:, own], blocks.scales[:, own] = codes.transpose(2, 0, 1), scales[:, 0].T


def _move_best_code(codes: Floats, steps: Floats, pulls: Floats, moments: Floats, top: int) -> None:
    """For each output, by one level."""
    ways = np.clip(np.sign(pulls), -codes, top - codes)
    moves = ways * steps
    gains = moves * (2 * pulls - moves * moments.diagonal()[:, None])
    outputs = np.flatnonzero(gains.max(axis=0) > 0)
    inputs = gains[:, outputs].argmax(axis=0)
    codes[inputs, outputs] += ways[inputs, outputs]
    pulls[:, outputs] -= moments[:, inputs] * moves[inputs, outputs]


def _refit_scales(per_scale: Floats, scales: Floats, pulls: Floats, moments: Floats) -> None:
    """By least squares, a block at a time. `per_scale` has the weights at a scale of 1."""
    size = per_scale.shape[1]
    for number, (weights, scale) in enumerate(zip(per_scale, scales, strict=True)):
        block = slice(number * size, (number + 1) * size)
        reach = moments[:, block] @ weights
        slope, curve = (np.einsum("io,io->o", weights, one[block]) for one in (pulls, reach))
        best = scale + np.divide(slope, curve, out=np.zeros_like(slope), where=curve > 0)
        change = np.clip(np.rint(best), 1, LARGEST_SCALE) - scale
        scale += change
        pulls -= reach * change

"""Asymmetric rounding in short blocks along each row, packed as `MatMulNBits` reads it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxmill.quantize.rotation import rotate


class Blocks(NamedTuple):
    """A rotated weight is (code - zero) * scale."""

    codes: NDArray[np.uint8]  # [outputs, blocks, block size]
    scales: NDArray[np.float16]  # [outputs, blocks]
    zeros: NDArray[np.uint8]  # [outputs, blocks]


def quantize_blocks(weight: NDArray[np.float32], bits: int, block_size: int) -> Blocks:
    """Rotate [outputs, inputs] and round each value to the nearest of its block's levels."""
    blocks = rotate(weight).reshape(len(weight), -1, block_size)
    top = 2**bits - 1
    # The range includes 0, since the zero point must itself be a code.
    low, high = np.minimum(blocks.min(axis=2), 0), np.maximum(blocks.max(axis=2), 0)
    scales = _round_up_to_float16((high - low) / top)
    steps = scales.astype(np.float32)
    zeros = np.rint(-low / steps)
    codes = np.clip(np.rint(blocks / steps[..., None]) + zeros[..., None], 0, top)
    return Blocks(codes.astype(np.uint8), scales, zeros.astype(np.uint8))


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack the last axis into whole bytes, the even element in the low half."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = np.concatenate([codes, np.zeros_like(codes[..., :1])], axis=-1)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def _round_up_to_float16(steps: NDArray[np.floating]) -> NDArray[np.float16]:
    # Rounding down would clip a block's extremes, and could give a step of 0.
    nearest = steps.astype(np.float16)
    too_small = (nearest < steps) | (nearest == 0)
    return np.where(too_small, np.nextafter(nearest, np.float16(np.inf)), nearest)

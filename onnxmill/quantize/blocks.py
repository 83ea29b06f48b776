"""Asymmetric rounding in short blocks along each row, packed as `MatMulNBits` reads it."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from onnxmill.quantize.rotation import Floats, rotate

LARGEST_SCALE = 255
_SMALLEST_UNIT = 1e-30  # keeps a row of zeros from dividing by zero


class BlockScheme(NamedTuple):
    bits: int
    block_size: int

    @property
    def top(self) -> int:
        """The largest code."""
        return (1 << self.bits) - 1


class Blocks(NamedTuple):
    """A rotated weight is (code - zero) * scale * unit.

    The blocks of a row differ little in size, so a byte is enough for each one's scale.
    """

    codes: NDArray[np.uint8]  # [outputs, blocks, block size]
    zeros: NDArray[np.uint8]  # [outputs, blocks]
    scales: NDArray[np.uint8]  # [outputs, blocks]
    units: Floats  # [outputs, 1]

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """One part's outputs after another's."""
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def values(self) -> Floats:
        """The rotated weights, [outputs, inputs]."""
        centred = self.codes.astype(np.float32) - self.zeros[..., None]
        values: Floats = centred * (self.scales * self.units)[..., None]
        return values.reshape(len(values), -1)


def quantize_blocks(weight: Floats, scheme: BlockScheme) -> Blocks:
    """Rotate [outputs, inputs] and round each value to the nearest of its block's levels."""
    blocks = rotate(weight).reshape(len(weight), -1, scheme.block_size)
    low, high = span(blocks, axis=2)
    wanted_steps = (high - low) / scheme.top
    units = unit_for(wanted_steps.max(axis=1, keepdims=True))
    scales = scales_for(wanted_steps, units)
    steps = scales * units
    zeros = np.rint(-low / steps)
    codes = np.clip(np.rint(blocks / steps[..., None]) + zeros[..., None], 0, scheme.top)
    return Blocks(codes.astype(np.uint8), zeros.astype(np.uint8), scales.astype(np.uint8), units)


def span(blocks: Floats, axis: int) -> tuple[Floats, Floats]:
    """The lowest and highest values. They enclose 0, since the zero point must be a code."""
    return np.minimum(blocks.min(axis=axis), 0), np.maximum(blocks.max(axis=axis), 0)


def unit_for(widest_step: Floats) -> Floats:
    return np.maximum(widest_step / LARGEST_SCALE, _SMALLEST_UNIT).astype(np.float32)


def scales_for(steps: Floats, units: Floats) -> Floats:
    """Whole numbers. Rounding down would clip a block's extremes."""
    scales: Floats = np.clip(np.ceil(steps / units), 1, LARGEST_SCALE)
    return scales


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack the last axis into whole bytes, the even element in the low half."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = np.concatenate([codes, np.zeros_like(codes[..., :1])], axis=-1)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)

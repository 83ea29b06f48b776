"""FP8 and MXFP4, undone in PyTorch and apart from the builder's reader."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

import torch

_FP8_SCALE = re.compile(r"(.+\.(?:weight|\w+_proj))_scale(?:_inv)?")
_MXFP4_BLOCKS = re.compile(r"(.+)_blocks")
_NOT_A_WEIGHT = re.compile(
    r"(activation|input|output)_scale$|\.([qkv]|kv|prob)_scale$|_zero_point$|_proj_(blocks|scales)$"
)


class Tensors(Protocol):
    """Tensors by name, in whatever type they have."""

    @property
    def names(self) -> Collection[str]: ...

    def shape(self, name: str) -> list[int]: ...

    def read(self, name: str, rows: slice | tuple[slice, slice] = ...) -> torch.Tensor: ...


class Scaled:
    """The float32 model that `stored` stands for."""

    def __init__(self, folder: Path, stored: Tensors) -> None:
        self._stored = stored
        self._scales = {m[1]: m[0] for m in map(_FP8_SCALE.fullmatch, stored.names) if m}
        packed = (m[1] for m in map(_MXFP4_BLOCKS.fullmatch, stored.names) if m)
        self._packed = {name for name in packed if f"{name}_scales" in stored.names}
        self.derived = self._scales.keys() | self._packed
        self.names = set(stored.names)
        if self.derived:
            self.names -= {*self._scales.values(), *filter(_NOT_A_WEIGHT.search, stored.names)}
            self.names |= self._packed
            self._blocks = _block_sizes(json.loads((folder / "config.json").read_bytes()))

    def shape(self, name: str) -> list[int]:
        if name not in self._packed:
            return self._stored.shape(name)
        experts, outputs, groups, group_bytes = self._stored.shape(f"{name}_blocks")
        return [experts, 2 * groups * group_bytes, outputs]

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        if name in self._packed:
            return self._unpack(name, rows)
        values = self._stored.read(name, rows).to(torch.float32, copy=True)
        if name in self._scales:
            self._scale(name, values, rows)
        return values

    def _scale(self, name: str, values: torch.Tensor, rows: slice) -> None:
        shape, scales = self.shape(name), _factors(self._stored.read(self._scales[name]))
        scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.dim()))
        sides = [size // count for size, count in zip(shape, scales.shape, strict=True)]
        for block in self._blocks:
            counts = [-(-size // side) for size, side in zip(shape[-2:], block, strict=True)]
            if counts == list(scales.shape[-2:]):
                sides[-2:] = block
        scales = scales[torch.arange(shape[0])[rows] // sides[0]]
        if len(shape) == 3:
            scales = scales.repeat_interleave(sides[1], 1)[:, : shape[1]]
        for columns, scale in zip(values.split(sides[-1], -1), scales.split(1, -1), strict=True):
            columns *= scale

    def _unpack(self, name: str, rows: slice) -> torch.Tensor:
        # A nibble is a sign, two bits of exponent and one of mantissa.
        code = torch.arange(16)
        exponent, half = code >> 1 & 3, (code & 1) / 2
        magnitude = torch.where(exponent == 0, half, (1 + half) * 2.0 ** (exponent - 1))
        value = torch.where(code < 8, magnitude, -magnitude)

        blocks = self._stored.read(f"{name}_blocks", rows)
        scales = _factors(self._stored.read(f"{name}_scales", rows))
        experts = torch.empty(len(blocks), *self.shape(name)[1:])
        for expert, packed, scale in zip(experts, blocks, scales, strict=True):
            codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
            expert.copy_((value[codes.int()] * scale[..., None]).flatten(1).T)
        return experts


def _factors(scales: torch.Tensor) -> torch.Tensor:
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _block_sizes(config: Any) -> list[list[int]]:
    """Every block size that the config names, at any depth."""
    if not isinstance(config, dict):
        return []
    named = [config.get("weight_block_size"), config.get("block_structure")]
    if (group := config.get("group_size")) and group > 0:
        named.append([1, group])
    deeper = [block for value in config.values() for block in _block_sizes(value)]
    return [block for block in named if isinstance(block, list)] + deeper

"""CPU stand-ins for Phi-3-small's flash-attn and Triton kernels.

The patches copy this file next to the model's code, so it imports nothing from onnxmill. That
also keeps the reference independent of the graph builder's mask.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch

# Queries attend in blocks of at most this many scores (64 MB in fp32), whatever the length.
MAX_SCORES = 2**24


@dataclass(frozen=True)
class BlockSparseParams:
    block_size: int
    local_blocks: int
    vertical_stride: int
    same_for_all_heads: bool

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls(
            config.blocksparse_block_size,
            config.blocksparse_num_local_blocks,
            config.blocksparse_vert_stride,
            config.blocksparse_homo_head_pattern,
        )

    def allows(self, heads: int, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Positions [Q] and [K] -> bool [heads, Q, K], leaving causality to the caller."""
        query_blocks, key_blocks = queries // self.block_size, keys // self.block_size
        local = query_blocks[:, None] - key_blocks < self.local_blocks
        step = 0 if self.same_for_all_heads else max(1, self.vertical_stride // heads)
        shifts = torch.arange(heads)[:, None, None] * step
        return local | ((key_blocks + shifts + 1) % self.vertical_stride == 0)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    padding_mask: torch.Tensor | None = None,
    sparse: BlockSparseParams | None = None,
) -> torch.Tensor:
    """Causal attention of q [B, heads, S, D], the last S positions, on k, v [B, heads, T, D].

    Tokens where `padding_mask` [B, T] is 0 take no position, are not seen, and give zeros.
    """
    batch, heads, new, _ = q.shape
    total = k.shape[2]
    block = max(1, MAX_SCORES // (heads * total))
    output = torch.zeros_like(q)
    for row in range(batch):
        real = torch.arange(total) if padding_mask is None else padding_mask[row].nonzero()[:, 0]
        keys, values = k[row, None, :, real], v[row, None, :, real]  # [1, heads, real, D]
        positions = torch.arange(len(real))
        first_query = int((real < total - new).sum())
        for start in range(first_query, len(real), block):
            end = min(start + block, len(real))
            visible = (positions[:end] <= positions[start:end, None])[None]
            if sparse is not None:
                visible = visible & sparse.allows(heads, positions[start:end], positions[:end])
            columns = real[start:end] - (total - new)
            output[row][:, columns] = torch.nn.functional.scaled_dot_product_attention(
                q[row][None, :, columns],
                keys[:, :, :end],
                values[:, :, :end],
                attn_mask=visible[None],
                scale=scale,
            )[0]
    return output

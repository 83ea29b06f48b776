"""Launches the GPU kernel."""

import torch
import triton

from .triton_flash_blocksparse_attn import kernel


class BlockSparseAttentionLayer(torch.nn.Module):
    def __init__(self, *, block_size):
        super().__init__()
        self.block_size = block_size

    def forward(self, q, k, v, scale):
        return kernel[(triton.cdiv(q.shape[2], self.block_size),)](q, k, v, scale)

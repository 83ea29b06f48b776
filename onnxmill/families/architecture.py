"""A decoder described as data: all that the builder may know about a model."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "gegelu"]


@dataclass(frozen=True)
class Rope:
    """Dimension i of a head turns with dimension i + len(frequencies); the rest stay."""

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0  # multiplies cos and sin


@dataclass(frozen=True)
class LongRope:
    """Replaces the usual `Rope` at every position of a row that is longer than `switch`."""

    switch: int
    rope: Rope


@dataclass(frozen=True)
class BlockSparsity:
    """Head h in block I sees block J if I - J < local_blocks, or stride | J + h * head_step + 1."""

    block_size: int
    local_blocks: int
    stride: int
    head_step: int


@dataclass(frozen=True)
class Layer:
    """Which earlier tokens a layer attends to. The default is all of them."""

    window: int | None = None  # keys seen, the token itself included
    sparse: bool = False


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocab_size: int
    context_length: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    tied_head: bool

    rope: Rope
    attention_scale: float
    norm_epsilon: float
    activation: Activation

    norm: Literal["rms", "layer"] = "rms"
    head_norms: bool = False  # on each query and key head, before RoPE
    branch_norms: bool = False  # on what attention and the MLP add to the residual
    long_rope: LongRope | None = None
    sparsity: BlockSparsity | None = None
    attention_softcap: float | None = None
    activation_limit: float | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    masked_token_ids: tuple[int, ...] = ()

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        kv_size = self.kv_heads * self.head_size
        return self.heads * self.head_size, kv_size, kv_size

    @property
    def sliding_window(self) -> int | None:
        return min((layer.window for layer in self.layers if layer.window), default=None)

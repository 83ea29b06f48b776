"""A decoder described as data: all that the builder may know about a model."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, TypeAlias

from onnxmill.errors import UnsupportedModelError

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
class HeadLayout:
    """The part of attention that an artifact states once: the cache's shape and the RoPE table."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    long_rope: LongRope | None = None

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        kv_size = self.kv_heads * self.head_size
        return self.heads * self.head_size, kv_size, kv_size


@dataclass(frozen=True, kw_only=True)
class Attention(HeadLayout):
    scale: float
    window: int | None = None  # keys seen, the token itself included
    sparsity: BlockSparsity | None = None
    softcap: float | None = None
    head_norms: bool = False  # on each query and key head, before RoPE


@dataclass(frozen=True)
class DenseMlp:
    size: int
    activation: Activation
    limit: float | None = None  # where gegelu clips its inputs


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    mlp: DenseMlp

    def with_mixer(self, **changes: Any) -> Self:
        return replace(self, mixer=replace(self.mixer, **changes))


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocab_size: int
    context_length: int
    hidden_size: int
    layers: tuple[Layer, ...]
    tied_head: bool
    norm_epsilon: float

    norm: Literal["rms", "layer"] = "rms"
    branch_norms: bool = False  # on what the mixer and the MLP add to the residual
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    masked_token_ids: tuple[int, ...] = ()

    @property
    def mixers(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers]

    @property
    def sliding_window(self) -> int | None:
        return min((mixer.window for mixer in self.mixers if mixer.window), default=None)

    @property
    def head_layout(self) -> HeadLayout:
        """That of every layer. A model whose layers differ in it is refused."""
        first, *others = self.mixers
        names = (field.name for field in fields(HeadLayout))
        if differ := [n for n in names if any(getattr(m, n) != getattr(first, n) for m in others)]:
            raise UnsupportedModelError(
                f"This model's layers differ in {', '.join(differ)}, which an artifact states once "
                "for all layers. The native exporter cannot build it."
            )
        return first

    def with_mixers(self, **changes: Any) -> Self:
        """The same change in every layer."""
        return replace(self, layers=tuple(layer.with_mixer(**changes) for layer in self.layers))

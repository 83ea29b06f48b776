"""A decoder described as data: all that the builder may know about a model."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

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
class QueryGrowth:
    """A query is multiplied by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class HeadLayout:
    """The part of attention that shapes a layer's cache and its RoPE table."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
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
    joint_norms: bool = False  # the same, but over all of a token's queries, and all of its keys
    value_norm: bool = False  # on each value head, with no gain
    query_growth: QueryGrowth | None = None
    sinks: bool = False  # one more unscaled logit in each head's softmax, with no value
    gated: bool = False  # The attended values are multiplied by sigmoid(`mixer_gate`).
    # An earlier layer whose keys and values this one reads. It then makes only queries.
    reads_layer: int | None = None

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        query, key, value = super().qkv_sizes
        return (query, key, value) if self.reads_layer is None else (query, 0, 0)


@dataclass(frozen=True)
class DeltaRule:
    """Linear attention. Q, K and V pass a causal convolution and SiLU; q and k are then scaled to
    length 1, and q by key_size^-0.5. With a state S [key_size, value_size] for each value head:

        S *= exp(-exp(decay_log) * softplus(decay + its bias))
        S += sigmoid(strength) * k (v - Sᵀk)ᵀ
        output = norm(Sᵀq) * SiLU(mixer_gate)
    """

    key_heads: int
    value_heads: int  # Neighbours share a key head.
    key_size: int
    value_size: int
    taps: int

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size


@dataclass(frozen=True)
class Convolution:
    """Splits its input into B, C and x, and gives C * convolution(B * x): causal, by channel."""

    channels: int
    taps: int

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.channels, self.channels, self.channels


Mixer: TypeAlias = Attention | DeltaRule | Convolution


@dataclass(frozen=True)
class DenseMlp:
    size: int
    activation: Activation
    limit: float | None = None  # where gegelu clips its inputs


@dataclass(frozen=True)
class Experts:
    """Each token takes the `active` with the highest router logits, weighted by their softmax."""

    count: int
    active: int
    each: DenseMlp
    softmax_over_all: bool = False  # The weights then add up to less than 1.
    shared: DenseMlp | None = None  # for every token, added to the others
    shared_gated: bool = False  # by sigmoid(`shared_gate`)
    # The router and the experts each normalize the residual for themselves, and the experts' sum
    # and the shared MLP's output are each normalized before they are added.
    own_norms: bool = False


@dataclass(frozen=True)
class TokenInput:
    """A third branch, through which each layer sees the token again. With e its embedding:

    p = (token_table[token] + token_norm(token_projection(e))) / √2
    hidden += token_out_norm(token_out(activation(token_gate(hidden)) * p))
    """

    size: int
    activation: Activation


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: DenseMlp | Experts
    token_input: TokenInput | None = None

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
    input_norms: bool = True  # on what the mixer and the MLP read
    branch_norms: bool = False  # on what they add to the residual
    layer_scales: bool = False  # Each layer ends by multiplying the whole residual by a number.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    masked_token_ids: tuple[int, ...] = ()

    @property
    def attentions(self) -> dict[int, Attention]:
        """By layer. The other layers have a state in place of keys and values."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {number: mixer for number, mixer in mixers if isinstance(mixer, Attention)}

    @property
    def sliding_window(self) -> int | None:
        windows = (mixer.window for mixer in self.attentions.values())
        return min(filter(None, windows), default=None)

    def with_mixers(self, **changes: Any) -> Self:
        """The same change in every layer that attends."""
        layers = (
            layer.with_mixer(**changes) if isinstance(layer.mixer, Attention) else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

"""The names and shapes that an architecture calls for, as `families/weights.py` lists them."""

from dataclasses import dataclass, field
from typing import TypeAlias

from onnxmill.families.architecture import (
    Architecture,
    Attention,
    Convolution,
    DeltaRule,
    DenseMlp,
    Experts,
    TokenInput,
)
from onnxmill.graph.index import cache_scale_names
from onnxmill.graph.rotary import table_shapes

_Shapes: TypeAlias = dict[str, tuple[int, ...]]


@dataclass
class ExpectedWeights:
    """As the parts of a `WeightIndex`."""

    matrices: _Shapes = field(default_factory=dict)  # [outputs, inputs]
    experts: _Shapes = field(default_factory=dict)  # [experts, outputs, inputs]
    tensors: _Shapes = field(default_factory=dict)
    optional: _Shapes = field(default_factory=dict)  # more tensors, which a model may lack


def expected_weights(architecture: Architecture, int8_cache: bool) -> ExpectedWeights:
    listing = _Listing(architecture)
    tensors = listing.weights.tensors
    tensors |= table_shapes(architecture)
    for number, mixer in architecture.attentions.items() if int8_cache else ():
        sizes = mixer.qkv_sizes
        tensors |= zip(cache_scale_names(number), ((sum(sizes),), sizes[:1]), strict=True)
    return listing.weights


class _Listing:
    """The weights that come from a checkpoint."""

    def __init__(self, architecture: Architecture) -> None:
        self.weights = ExpectedWeights()
        self._architecture, self._hidden, self._prefix = architecture, architecture.hidden_size, ""
        for table in ("embedding",) if architecture.tied_head else ("embedding", "head"):
            self._matrix(table, architecture.vocab_size)
        self._norms("final_norm")
        for number, layer in enumerate(architecture.layers):
            self._prefix = f"layers.{number}."
            self._mixer(layer.mixer)
            self._mlp(layer.mlp)
            if layer.token_input:
                self._token_input(layer.token_input)
            if architecture.input_norms:
                self._norms("attention_norm", "mlp_norm")
            if architecture.branch_norms:
                self._norms("attention_out_norm", "mlp_out_norm")
            if architecture.layer_scales:
                self._tensor("scale", 1)

    def _mixer(self, mixer: Attention | DeltaRule | Convolution) -> None:
        query, key, value = mixer.qkv_sizes
        mixed = query if isinstance(mixer, Attention) else value
        self._matrix("qkv", query + key + value)
        self._matrix("attention_out", self._hidden, mixed)
        match mixer:
            case Attention():
                for role, size in (("query_norm", query), ("key_norm", key)):
                    if size and (mixer.head_norms or mixer.joint_norms):
                        self._norms(role, size=size if mixer.joint_norms else mixer.head_size)
                if mixer.sinks:
                    self._tensor("sinks", mixer.heads)
                if mixer.gated:
                    self._matrix("mixer_gate", mixed)
            case Convolution():
                self._tensor("convolution", mixer.channels, 1, mixer.taps)
                self._bias("convolution", mixer.channels)
            case DeltaRule():
                self._tensor("convolution", query + key + value, 1, mixer.taps)
                self._matrix("mixer_gate", mixed)
                self._matrix("strength", mixer.value_heads)
                self._matrix("decay", mixer.value_heads)
                self._tensor("decay.bias", mixer.value_heads)
                self._tensor("decay_log", mixer.value_heads)
                self._norms("value_norm", size=mixer.value_size)

    def _mlp(self, mlp: DenseMlp | Experts) -> None:
        if isinstance(mlp, DenseMlp):
            for role, shape in self._mlp_shapes(mlp).items():
                self._matrix(role, *shape)
            return
        self._matrix("router", mlp.count)
        self.weights.optional[f"{self._prefix}router_scales"] = (mlp.count,)
        for role, shape in self._mlp_shapes(mlp.each).items():
            self.weights.experts[f"{self._prefix}experts.{role}"] = (mlp.count, *shape)
            self._bias(f"experts.{role}", mlp.count * shape[0])
        if mlp.shared:
            self._mlp(mlp.shared)
        if mlp.shared_gated:
            self._matrix("shared_gate", 1)
        if mlp.own_norms:
            self._norms("router_norm", "experts_norm", "experts_out_norm", "shared_out_norm")

    def _mlp_shapes(self, mlp: DenseMlp) -> _Shapes:
        inward = (mlp.size, self._hidden)
        return {"gate": inward, "up": inward, "down": inward[::-1]}

    def _token_input(self, branch: TokenInput) -> None:
        self._matrix("token_table", self._architecture.vocab_size, branch.size)
        self._matrix("token_projection", branch.size)
        self._norms("token_norm", size=branch.size)
        self._matrix("token_gate", branch.size)
        self._matrix("token_out", self._hidden, branch.size)
        self._norms("token_out_norm")

    def _matrix(self, role: str, outputs: int, inputs: int | None = None) -> None:
        self.weights.matrices[self._prefix + role] = (outputs, inputs or self._hidden)
        self._bias(role, outputs)

    def _norms(self, *roles: str, size: int | None = None) -> None:
        for role in roles:
            self._tensor(role, size or self._hidden)
            if self._architecture.norm == "layer":
                self._tensor(f"{role}.bias", size or self._hidden)

    def _tensor(self, role: str, *shape: int) -> None:
        self.weights.tensors[self._prefix + role] = shape

    def _bias(self, role: str, size: int) -> None:
        self.weights.optional[f"{self._prefix}{role}.bias"] = (size,)

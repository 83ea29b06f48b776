"""Canonical weights: each is some rows of checkpoint tensors, read only when asked for.

Matrices are [outputs, inputs]. With L for `layers.N`, the names are:

    embedding, head (absent when tied), final_norm
    L.attention_norm, L.qkv (all Q, all K, all V), L.attention_out, L.mlp_norm, L.gate, L.up, L.down
    L.query_norm, L.key_norm                with `head_norms` or `joint_norms`
    L.attention_out_norm, L.mlp_out_norm    with `branch_norms`
    L.scale [1]                             with `layer_scales`
    L.sinks [heads]                         with `sinks`
    L.mixer_gate                            with `gated`, and in a `DeltaRule`
    L.convolution [channels, 1, taps]       in a `Convolution` or a `DeltaRule`
    L.strength, L.decay, L.decay.bias, L.decay_log, L.value_norm    in a `DeltaRule`
    L.token_table, L.token_projection, L.token_norm, L.token_gate, L.token_out, L.token_out_norm

Every mixer begins with `qkv` and ends with `attention_out`. In a layer of `Experts`, `gate`, `up`
and `down` are the shared MLP's, and there are

    L.router [experts, hidden]
    L.experts.gate, L.experts.up, L.experts.down    every expert's rows, one after another
    L.shared_gate [1, hidden]                       with `shared_gated`
    L.router_norm, L.experts_norm, L.experts_out_norm, L.shared_out_norm    with `own_norms`
    L.router_scales [experts]                       if each expert's weight has a factor

A matrix or a norm may have a `NAME.bias` beside it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.families.architecture import Architecture
from onnxmill.families.stored_names import HEAD_TENSOR, StoredNames
from onnxmill.source.tensor_names import is_value_head, warn_of_value_heads

if TYPE_CHECKING:  # Its bf16 library is slow to load, and judging a config needs none.
    from onnxmill.source.checkpoint import Checkpoint

EMBEDDING_TENSOR = "model.embed_tokens.weight"

# Some checkpoints save these buffers; the config determines them.
_IGNORABLE = re.compile(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")
# A layer that reads another's keys and values may have been saved with makers of its own.
_KEYS_AND_VALUES = re.compile(r".*\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.\w+")
_BLOCK_ELEMENTS = 1 << 20


class Place(NamedTuple):
    """Where an expert lies along the first axis of a tensor that holds them all."""

    expert: int
    of: int


@dataclass(frozen=True)
class Rows:
    """Some rows of a checkpoint tensor, or of one expert in it, which must have the given shape."""

    tensor: str
    shape: tuple[int, ...]
    selection: range | None = None
    plus: float = 0.0
    times: float = 1.0
    columns: range | None = None
    place: Place | None = None
    transposed: bool = False  # The expert is stored as [inputs, outputs].
    # Where the same numbers lie in a checkpoint that has no such tensor.
    otherwise: Rows | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.shape[::-1] if self.transposed else self.shape
        return (self.place.of, *shape) if self.place else shape

    @property
    def indices(self) -> range:
        return range(self.shape[0]) if self.selection is None else self.selection


# canonical name -> the rows to stack
Layout: TypeAlias = dict[str, tuple[Rows, ...]]
Shapes: TypeAlias = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Weight:
    checkpoint: Checkpoint
    pieces: tuple[Rows, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return stacked_shape(self.pieces)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """All rows in order, a few megabytes at a time."""
        for piece in self.pieces:
            for block in self._stored_blocks(piece):
                if not np.isfinite(block).all():
                    raise BadInputError(
                        f"{piece.tensor} holds NaN or infinity, so its training diverged or the "
                        "file is damaged. Export another checkpoint."
                    )
                if piece.plus:
                    block = block + np.float32(piece.plus)
                yield block if piece.times == 1 else block * np.float32(piece.times)

    def read(self) -> NDArray[np.float32]:
        return np.concatenate(list(self.blocks()))

    def split(self, experts: int) -> list[Weight]:
        """One for each expert. Each has as many pieces as the others."""
        size = len(self.pieces) // experts
        starts = range(0, len(self.pieces), size)
        return [replace(self, pieces=self.pieces[start : start + size]) for start in starts]

    def _stored_blocks(self, piece: Rows) -> Iterator[NDArray[np.float32]]:
        if piece.place:
            expert = piece.place.expert
            [whole] = self.checkpoint.read(piece.tensor, slice(expert, expert + 1))
            whole = whole.T if piece.transposed else whole
        step = max(1, _BLOCK_ELEMENTS // int(np.prod(piece.shape[1:])))
        for start in range(0, len(piece.indices), step):
            rows = _as_slice(piece.indices[start : start + step])
            if piece.place:
                block = whole[rows]
            elif piece.columns:
                block = self.checkpoint.read_columns(piece.tensor, rows, _as_slice(piece.columns))
            else:
                block = self.checkpoint.read(piece.tensor, rows)
            yield np.ascontiguousarray(block)


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def stacked_shape(pieces: tuple[Rows, ...]) -> tuple[int, ...]:
    rows, columns = sum(len(piece.indices) for piece in pieces), pieces[0].columns
    return (rows, len(columns)) if columns else (rows, *pieces[0].shape[1:])


def weight_shapes(architecture: Architecture, layout: Layout) -> Shapes:
    """Those of the weights that `bind` will give, known from the config alone."""
    tables = ("embedding",) if architecture.tied_head else ("embedding", "head")
    table = (architecture.vocab_size, architecture.hidden_size)
    return dict.fromkeys(tables, table) | {
        name: stacked_shape(pieces) for name, pieces in layout.items()
    }


def linear(name: str, *pieces: Rows, bias: bool = False) -> Layout:
    """A matrix or norm from rows of `*.weight` tensors, with the same rows of their biases."""
    if not bias:
        return {name: pieces}
    biases = tuple(
        Rows(piece.tensor.removesuffix("weight") + "bias", piece.shape[:1], piece.selection)
        for piece in pieces
    )
    return {name: pieces, f"{name}.bias": biases}


def scaled(layout: Layout, factor: float, *roles: str) -> Layout:
    """With a constant folded into every weight of these roles, and into its bias."""
    endings = tuple(f".{role}{suffix}" for role in roles for suffix in ("", ".bias"))
    return layout | {
        name: tuple(replace(piece, times=factor) for piece in pieces)
        for name, pieces in layout.items()
        if name.endswith(endings)
    }


def bind(layout: Layout, architecture: Architecture, checkpoint: Checkpoint) -> dict[str, Weight]:
    """Add the token tables, and check that the layout and the checkpoint match exactly."""
    stored = StoredNames(checkpoint.names)
    layout = _token_tables(architecture, checkpoint, stored) | {
        name: tuple(_as_stored(piece, stored) for piece in pieces)
        for name, pieces in layout.items()
    }
    wanted = {piece.tensor: piece.stored_shape for pieces in layout.values() for piece in pieces}
    _check_nothing_unused(wanted, architecture, stored)
    _check_shapes(wanted, checkpoint)
    warn_of_value_heads(checkpoint.names)
    stored.warn_of_other_parts()
    return {name: Weight(checkpoint, pieces) for name, pieces in layout.items()}


def _as_stored(piece: Rows, stored: StoredNames) -> Rows:
    if (other := piece.otherwise) and piece.tensor not in stored and other.tensor in stored:
        piece = replace(other, plus=piece.plus, times=piece.times)
    return replace(piece, tensor=stored[piece.tensor], otherwise=None)


def _token_tables(
    architecture: Architecture, checkpoint: Checkpoint, stored: StoredNames
) -> Layout:
    shape = (architecture.vocab_size, architecture.hidden_size)
    embedding, head = Rows(stored[EMBEDDING_TENSOR], shape), Rows(stored[HEAD_TENSOR], shape)
    if not architecture.tied_head:
        return {"embedding": (embedding,), "head": (head,)}
    if HEAD_TENSOR not in stored:
        return {"embedding": (embedding,)}
    if EMBEDDING_TENSOR not in stored:
        return {"embedding": (head,)}
    _check_shapes({embedding.tensor: shape, head.tensor: shape}, checkpoint)
    copies = (Weight(checkpoint, (table,)).blocks() for table in (embedding, head))
    if not all(map(np.array_equal, *copies)):
        raise BadInputError(
            f"config.json ties the head to the embedding, but {head.tensor} differs from "
            f"{embedding.tensor}. If the head was trained apart, set tie_word_embeddings to false."
        )
    return {"embedding": (embedding,)}


def _check_nothing_unused(
    wanted: Mapping[str, object], architecture: Architecture, stored: StoredNames
) -> None:
    readers = {n for n, mixer in architecture.attentions.items() if mixer.reads_layer is not None}

    def is_spare(name: str) -> bool:
        if maker := _KEYS_AND_VALUES.fullmatch(name):
            return int(maker[1]) in readers
        return is_value_head(name) or bool(_IGNORABLE.fullmatch(name))

    # A head that is not wanted has been compared with the embedding.
    known = {*wanted, stored[HEAD_TENSOR]}
    unused = [name for name in stored.of_text_model if name not in known and not is_spare(name)]
    if unused:
        raise UnsupportedModelError(
            f"The checkpoint has tensors that its config gives no use for: {_some(unused)}. "
            "Merge any adapter into the model, with PEFT's `merge_and_unload()`, and save the "
            "result; or correct config.json."
        )


def _check_shapes(wanted: Mapping[str, tuple[int, ...]], checkpoint: Checkpoint) -> None:
    if missing := [name for name in wanted if name not in checkpoint.names]:
        raise BadInputError(
            f"The checkpoint lacks tensors that its config calls for: {_some(missing)}. "
            "Save the whole model again, or correct config.json."
        )
    for name, shape in wanted.items():
        checkpoint.check_readable(name)
        if checkpoint.shape(name) != shape:
            raise BadInputError(
                f"{name} has shape {list(checkpoint.shape(name))}, and config.json implies "
                f"{list(shape)}. Correct config.json (vocab_size, if tokens were added)."
            )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more

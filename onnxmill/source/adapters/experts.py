"""LoRA on a layer's stacked experts (PEFT's `target_parameters`), however the files hold them.

In memory a layer has `gate_up_proj` and `down_proj`, each [experts, rows, columns]. An adapter's
keys do not say which of the two a pair of factors is for, and PEFT's releases differ in which way
round the product lies. The shapes tell both.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.source.adapters.changes import WRONG_BASE, ExpertFactors
from onnxmill.source.adapters.config import MERGE_IT, AdapterConfig
from onnxmill.source.tensor_files import Tensor, TensorInFile, check_float

_EXPERTS = re.compile(
    r"(?:.*\.)?(?:experts\.(?:(?P<expert>\d+)\.)?|(?=(?:in|out)put_linear))(?P<part>\w+)(\.weight)?"
)
# A part, as files name it -> its parameter, and which half of that one's rows it is
_PARTS = {
    **dict.fromkeys(("gate_up_proj", "input_linear", "gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "output_linear", "w2"), ("down_proj", 0)),
}


class _Piece(NamedTuple):
    name: str
    tensor: Tensor
    expert: int | None  # None where it holds them all
    first_row: int


@dataclass(frozen=True, eq=False)
class _Update:
    a: TensorInFile  # [experts * rank, inputs]
    b: TensorInFile  # [outputs, rank * experts]
    experts: int
    scale: float
    transposed: bool  # An expert is [inputs, outputs].

    def of(self, expert: int, rows: slice) -> NDArray[np.float32]:
        rank = self.a.shape[0] // self.experts
        a = self.a.read(range(expert * rank, (expert + 1) * rank))
        b = _stored_b(self)[:, expert :: self.experts].astype(np.float32)
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return (np.float32(self.scale) * left[rows]) @ right


# Every expert's columns are spread over all of B, and a layer has two.
@lru_cache(maxsize=2)
def _stored_b(update: _Update) -> NDArray[Any]:
    return update.b.read_stored(range(update.b.shape[0]))


@dataclass(frozen=True)
class MergedExperts:
    piece: _Piece
    update: _Update

    @property
    def shape(self) -> tuple[int, ...]:
        return self.piece.tensor.shape

    def read(self, rows: range) -> NDArray[np.float32]:
        _, tensor, expert, first = self.piece
        values = tensor.read(rows)
        if expert is not None:
            values += self.update.of(
                expert, slice(first + rows.start, first + rows.stop, rows.step)
            )
        else:
            for matrix, index in zip(values, rows, strict=True):
                matrix += self.update.of(index, slice(None))
        return values


def merged_experts(
    config: AdapterConfig, updates: Sequence[ExpertFactors], layer: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Those of one `layer`'s tensors that change."""
    parameters = _find_parameters(layer)
    targets = {}
    for factors in updates:
        sides = sorted((factors.b.shape[0], factors.a.shape[1]))
        fitting = [name for name, ps in parameters.items() if sorted(_shape(ps)[1:]) == sides]
        if not fitting:
            raise BadInputError(f"The adapter does not fit {factors.module}. {WRONG_BASE}")
        targets[fitting[0]] = factors

    # Both parameters lie the same way round, and they cannot both be square.
    oblong = [name for name, f in targets.items() if f.b.shape[0] != f.a.shape[1]]
    if not oblong:
        raise UnsupportedModelError(
            f"The adapter changes only square matrices of {updates[0].module}, so nothing tells "
            f"which way round its factors lie. {MERGE_IT}"
        )
    transposed = targets[oblong[0]].b.shape[0] != _shape(parameters[oblong[0]])[1]

    merged: dict[str, Tensor] = {}
    for name, (module, a, b) in targets.items():
        path, experts = f"{module}.{name}", _shape(parameters[name])[0]
        if {a.shape[0], b.shape[1]} != {experts * config.rank(path)}:
            raise BadInputError(
                f"The adapter's {path} is not of rank {config.rank(path)} for each of {experts} "
                f"experts. {WRONG_BASE}"
            )
        update = _Update(a, b, experts, config.scale(path), transposed)
        merged |= {piece.name: MergedExperts(piece, update) for piece in parameters[name]}
    return merged


def _find_parameters(layer: Mapping[str, Tensor]) -> dict[str, list[_Piece]]:
    parameters: dict[str, list[_Piece]] = {}
    for name, tensor in layer.items():
        if (match := _EXPERTS.fullmatch(name)) and match["part"] in _PARTS:
            check_float(name, tensor)
            parameter, half = _PARTS[match["part"]]
            expert = int(match["expert"]) if match["expert"] else None
            piece = _Piece(name, tensor, expert, half * tensor.shape[0])
            parameters.setdefault(parameter, []).append(piece)
    return parameters


def _shape(pieces: Sequence[_Piece]) -> tuple[int, ...]:
    """Of the parameter that they make up."""
    if pieces[0].expert is None:
        return pieces[0].tensor.shape
    rows, columns = pieces[0].tensor.shape
    last_start = max(piece.first_row for piece in pieces)
    return len({piece.expert for piece in pieces}), last_start + rows, columns

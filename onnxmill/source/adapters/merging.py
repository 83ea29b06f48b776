"""A base's tensors with an adapter merged in, any rows at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError
from onnxmill.source.adapters.changes import (
    HEAD,
    TABLE,
    WRONG_BASE,
    Change,
    Lora,
    Tokens,
    find_changes,
    text_name,
    unties,
)
from onnxmill.source.adapters.config import MERGE_IT, STAGED_CONFIG, AdapterConfig
from onnxmill.source.adapters.experts import merged_experts
from onnxmill.source.files import ADAPTER_WEIGHTS
from onnxmill.source.tensor_files import Tensor, TensorInFile, check_float, list_tensors

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Merged:
    start: Tensor
    tokens: Tokens | None
    lora: Lora | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.start.shape

    def read(self, rows: range) -> NDArray[np.float32]:
        values = self._updated(rows)
        if self.lora and self.lora.lengths:
            if self.lora.embedding:
                values *= _whole(self.lora.lengths) / self._column_lengths
            else:
                values *= (self.lora.lengths.read(rows) / np.linalg.norm(values, axis=1))[:, None]
        return values

    def _updated(self, rows: range) -> NDArray[np.float32]:
        values = self.start.read(rows)
        if self.tokens:
            for place, token in enumerate(self.tokens.ids):
                if token in rows:
                    [values[rows.index(token)]] = self.tokens.rows.read(range(place, place + 1))
        if lora := self.lora:
            if lora.embedding:  # Of A, [rank, vocabulary], only these tokens' columns are read.
                columns = np.stack([lora.a.at(k).read(rows) for k in range(lora.a.shape[0])], 1)
                values += (lora.scale * columns) @ _whole(lora.b).T
            else:
                values += (lora.scale * lora.b.read(rows)) @ _whole(lora.a)
        return values

    @cached_property
    def _column_lengths(self) -> NDArray[np.float32]:
        """Each of an embedding's outputs spans all rows, so DoRA takes one more pass."""
        rows, step = range(self.shape[0]), max(1, _BLOCK_ELEMENTS // self.shape[1])
        squares = np.zeros(self.shape[1])
        for start in rows[::step]:
            squares += np.square(self._updated(rows[start : start + step])).sum(0, np.float64)
        return np.sqrt(squares).astype(np.float32)


def with_adapter_merged(base: Mapping[str, Tensor], folder: Path) -> Mapping[str, Tensor]:
    """`base` itself, unless an adapter has been staged in `folder`."""
    if not (folder / STAGED_CONFIG).exists():
        return base
    config = AdapterConfig.model_validate_json((folder / STAGED_CONFIG).read_bytes())
    weights = next(folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists())
    changes = find_changes(config, list_tensors(weights))

    tensors, names = dict(base), {text_name(name): name for name in base}
    tables = [names[name] for name in (TABLE, HEAD) if name in names]
    if len(tables) == 1 or (tables and config.tied_base):
        # Each gets a name of its own. The head's goes unused unless it parts, or is to be compared.
        holder = "language_model." if tables[0].startswith("language_model.") else ""
        tensors.setdefault(names.setdefault(TABLE, f"{holder}model.{TABLE}"), base[tables[0]])
        if HEAD in names or HEAD in changes or unties(config, changes):
            tensors.setdefault(names.setdefault(HEAD, holder + HEAD), base[tables[0]])
            changes |= _shared(config, changes.get(TABLE, Change()), changes.get(HEAD, Change()))

    for name, change in changes.items():
        if change.experts:
            prefix = ".".join(name.split(".")[:2]) + "."  # layers.N.
            layer = {full: tensors[full] for n, full in names.items() if n.startswith(prefix)}
            tensors |= merged_experts(config, change.experts, layer)
        elif name in names:
            tensors[names[name]] = _merged(name, tensors[names[name]], change)
        else:
            raise BadInputError(
                f"The adapter changes {name}, which its base's files lack. {WRONG_BASE} If that "
                f"is so already, the files hold it in another form. {MERGE_IT}"
            )
    return tensors


def check_token_ids(name: str, tokens: Tokens, rows: int) -> None:
    if max(tokens.ids) >= rows:
        raise BadInputError(
            f"The adapter trains token {max(tokens.ids)}, and {name} has {rows} rows. If the "
            "vocabulary was grown, save the adapter with `save_embedding_layers=True`."
        )


def _shared(config: AdapterConfig, table: Change, head: Change) -> dict[str, Change]:
    """In PEFT a tied pair has one frozen weight, and the head follows the table's tokens."""
    return {
        TABLE: replace(table, frozen=table.frozen or head.frozen),
        HEAD: Change(
            frozen=head.frozen or table.frozen,
            trained=head.trained or (table.trained if config.ensure_weight_tying else None),
            tokens=head.tokens or (None if head.trained else table.tokens),
            lora=head.lora,
        ),
    }


def _merged(name: str, base: Tensor, change: Change) -> Merged:
    start = change.trained or change.frozen or base
    check_float(name, start)
    # Only a table's rows may differ from the base's.
    free = int(name in (TABLE, HEAD))
    fits = start.shape[free:] == base.shape[free:]
    fits &= not change.lora or change.lora.shape == start.shape
    fits &= not change.tokens or change.tokens.rows.shape[1:] == start.shape[1:]
    if not fits:
        raise BadInputError(
            f"The adapter does not fit {name}, of shape {list(base.shape)}. {WRONG_BASE}"
        )
    if change.tokens:
        check_token_ids(name, change.tokens, start.shape[0])
    return Merged(start, change.tokens, change.lora)


def _whole(tensor: TensorInFile) -> NDArray[np.float32]:
    return tensor.read(range(tensor.shape[0]))

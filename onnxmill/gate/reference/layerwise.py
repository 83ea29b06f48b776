"""Runs a transformers model with one decoder layer in memory at a time.

The model's own `forward` still makes the masks and rotary tables, scales the embeddings and shapes
the logits. It runs with stand-ins for its layers, in three stages:

1. For each row, the stand-ins record what each layer would have been called with.
2. Each real layer is read, takes all rows with those arguments, and is dropped.
3. The stand-ins hand the last hidden states to the final norm and the head.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onnxmill.errors import BadInputError
from onnxmill.gate.reference import blocks
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.progress import Progress, silent
from onnxmill.source.remote_code import check_weights


@dataclass
class _RowState:
    hidden: torch.Tensor = None  # [1, S, hidden]
    # For each layer, its arguments after the hidden states.
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)


class _LayersRecordedError(Exception):
    """Leaves the model's `forward` once the layers of interest have been reached."""


class LayerwiseModel:
    """`module` is a causal LM in the layout of Llama, whose parameters are on the meta device."""

    def __init__(self, module: Any, files: WeightFiles) -> None:
        self.module = module
        self._files = files
        self._layers = module.base_model.layers
        self._table = module.get_input_embeddings()
        self._stored_names = _stored_names(module, files)

        self._head = module.get_output_embeddings()
        blocks.stream_head(self._head, files, self._stored_names[self._head, "weight"])
        for layer in self._layers:
            blocks.split_positions(layer.mlp)
        in_layers = set(self._layers.modules())
        streamed = {(self._table, "weight"), (self._head, "weight")}
        for part, name in self._stored_names:
            if part not in in_layers and (part, name) not in streamed:
                self._load(part, name)

        # Older layers return a tuple and newer ones a tensor; the stand-ins must do the same.
        self._layers_return_tuples = False
        self._layers_return_tuples = isinstance(self._try_first_layer(), tuple)

    def logits(
        self,
        rows: list[list[int]],
        positions: list[list[int]],
        progress: Progress = silent,
        watch: Callable[[list[NDArray[np.float32]]], None] = lambda streams: None,
    ) -> Iterator[NDArray[np.float32]]:
        """For each row in turn, its logits at the given positions.

        `watch` sees every row's residual stream before the first layer, and after each.
        """
        with torch.no_grad():
            states = self._embed(rows, len(self._layers))
            watch([state.hidden[0].numpy() for state in states])
            for index, layer in enumerate(self._layers):
                progress("Running PyTorch", index, len(self._layers))
                with self._loaded(layer):
                    for state in states:
                        args, kwargs = state.calls[index]
                        output = layer(state.hidden, *args, **kwargs)
                        state.hidden = output[0] if isinstance(output, tuple) else output
                watch([state.hidden[0].numpy() for state in states])
            progress("Running PyTorch", len(self._layers), len(self._layers))
            wanted = [state.hidden[0, at] for state, at in zip(states, positions, strict=True)]
            del states
        yield from self._finish(wanted)

    def _try_first_layer(self) -> Any:
        """Its output for one token. Code that alters weights as it runs is caught here."""
        [row] = self._embed([[0]], layers=1)
        args, kwargs = row.calls[0]
        _drop(self._table, "weight")
        with torch.no_grad(), self._loaded(self._layers[0]):
            output = self._layers[0](row.hidden, *args, **kwargs)
            check_weights(self.module, self._files)
        return output

    def _embed(self, rows: list[list[int]], layers: int) -> list[_RowState]:
        # The table holds only the tokens in use, and the rows are renumbered to match.
        used = torch.tensor(sorted({token for row in rows for token in row}))
        name = self._stored_names[self._table, "weight"]
        self._table.weight = _parameter(
            blocks.read_table_rows(self._files, name, self._table, used)
        )
        self._table.padding_idx = None
        return [self._record(torch.searchsorted(used, torch.tensor([row])), layers) for row in rows]

    def _record(self, input_ids: torch.Tensor, layers: int) -> _RowState:
        row = _RowState()

        def record(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            row.hidden = hidden_states
            row.calls.append((args, kwargs))
            if len(row.calls) == layers:
                raise _LayersRecordedError
            return hidden_states

        with suppress(_LayersRecordedError):
            self._forward(input_ids, record)
        return row

    def _finish(self, hidden: list[torch.Tensor]) -> Iterator[NDArray[np.float32]]:
        """What follows the layers treats positions alike, so rows share a pass over the head."""
        room = 2 * blocks.BLOCK_FLOATS // self._head.out_features
        group: list[torch.Tensor] = []
        for row in hidden:
            if group and sum(map(len, group)) + len(row) > room:
                yield from self._run_head(group)
                group = []
            group.append(row)
        yield from self._run_head(group)

    def _run_head(self, group: list[torch.Tensor]) -> list[NDArray[np.float32]]:
        joined = torch.cat(group)[None]
        with torch.no_grad():
            output = self._forward(torch.zeros(1, 1, dtype=torch.long), lambda *_, **__: joined)
        return [part.numpy() for part in output.logits[0].split([len(row) for row in group])]

    def _forward(self, input_ids: torch.Tensor, stand_in: Callable[..., torch.Tensor]) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(*args, **kwargs)
            return (hidden,) if self._layers_return_tuples else hidden

        for layer in self._layers:
            layer.forward = forward
        try:
            return self.module(input_ids=input_ids, use_cache=False, return_dict=True)
        finally:
            for layer in self._layers:
                del layer.forward

    @contextmanager
    def _loaded(self, layer: Any) -> Iterator[None]:
        slots = [(part, name) for part in layer.modules() for name in _own_parameters(part)]
        for part, name in slots:
            self._load(part, name)
        yield
        for part, name in slots:
            _drop(part, name)

    def _load(self, part: Any, name: str) -> None:
        stored_name = self._stored_names[part, name]
        tensor, expected = self._files.read(stored_name), getattr(part, name).shape
        if tensor.shape != expected:
            raise BadInputError(
                f"{stored_name} has shape {list(tensor.shape)}, and config.json implies "
                f"{list(expected)}. Use the config that the weights were saved with."
            )
        setattr(part, name, _parameter(tensor))


def _parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


def _drop(part: Any, name: str) -> None:
    setattr(part, name, _parameter(getattr(part, name).to("meta")))


def _own_parameters(part: Any) -> list[str]:
    return [name for name, _ in part.named_parameters(recurse=False)]


def _stored_names(module: Any, files: WeightFiles) -> dict[tuple[Any, str], str]:
    """Where each parameter is in the files. None may be missing, and no tensor left over."""
    stored = files.names
    found = {}
    for path, part in module.named_modules():
        for name in _own_parameters(part):
            full = f"{path}.{name}"
            # A bare decoder is saved without the causal LM's prefix.
            bare = full.removeprefix(f"{module.base_model_prefix}.")
            found[part, name] = bare if bare in stored else full

    head, table = module.get_output_embeddings(), module.get_input_embeddings()
    if getattr(module.config, "tie_word_embeddings", False):
        for absent, other in ((head, table), (table, head)):
            if found[absent, "weight"] not in stored:
                found[absent, "weight"] = found[other, "weight"]

    buffers = {name for name, _ in module.named_buffers()}
    spare = stored - set(found.values()) - buffers - files.value_heads
    unused = {name for name in spare if ".rotary_emb." not in name}
    for problem, names in (("lacks", set(found.values()) - stored), ("has an unused", unused)):
        if names:
            raise BadInputError(
                f"The checkpoint {problem} tensor {min(names)} for {type(module).__name__} "
                f"({len(names)} in all). Use the config that the weights were saved with."
            )
    return found

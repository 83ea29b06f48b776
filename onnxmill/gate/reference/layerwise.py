"""Runs a transformers model with one decoder layer in memory at a time.

The model's own `forward` still makes the masks and rotary tables, scales the embeddings and shapes
the logits. It runs with stand-ins for its layers, in three stages:

1. For each row, the stand-ins record what each layer would have been called with.
2. Each real layer is read, takes all rows with those arguments, and is dropped.
3. The stand-ins hand the last hidden states to the final norm and the head.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onnxmill.gate.reference import blocks
from onnxmill.gate.reference.experts import find_experts, has_router, run_together, stream_experts
from onnxmill.gate.reference.lockstep import in_lockstep, pooled
from onnxmill.gate.reference.packing import packed
from onnxmill.gate.reference.parameters import StoredParameters
from onnxmill.gate.reference.routing import Routing
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.progress import Progress, silent
from onnxmill.source.remote_code import check_weights

_POOLED_TOKENS = 1024  # Rows share products up to this many. One of the gate's alone is too short.


@dataclass
class _RowState:
    hidden: torch.Tensor = None  # [1, S, hidden]
    # For each layer, its arguments after the hidden states. Keys and values that layers share
    # travel in one of these, which the real layers fill and read.
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    routing: Routing | None = None

    def run(self, index: int, layer: Any) -> Any:
        args, kwargs = self.calls[index]
        return layer(self.hidden, *args, **kwargs)

    def run_routed(self, index: int, layer: Any) -> Any:
        with self.routing.in_layer(index) if self.routing else nullcontext():
            return self.run(index, layer)


class _LayersRecordedError(Exception):
    """Leaves the model's `forward` once the layers of interest have been reached."""


class LayerwiseModel:
    """`module` is a causal LM in the layout of Llama, whose parameters are on the meta device."""

    def __init__(self, module: Any, files: WeightFiles) -> None:
        self.module = module
        self._stored = stored = StoredParameters(module, files)
        self._paths = {part: path for path, part in module.named_modules()}
        self._layers = module.base_model.layers
        # Gemma 4 has a second table, with a slice for each layer.
        self._tables = [part for part in self._paths if isinstance(part, torch.nn.Embedding)]
        self._head = module.get_output_embeddings()

        blocks.stream_linear(self._head, stored, f"{self._paths[self._head]}.weight")
        for layer in self._layers:
            if (experts := find_experts(layer)) is not None:
                stream_experts(experts, stored, self._paths[experts])
            blocks.split_mlp_positions(layer)
        self._load_what_stays()

        # Older layers return a tuple and newer ones a tensor; the stand-ins must do the same.
        self._layers_return_tuples = False
        self._layers_return_tuples = isinstance(self._try_first_layer(), tuple)

    def logits(
        self,
        rows: list[list[int]],
        positions: list[list[int]],
        progress: Progress = silent,
        watch: Callable[[list[NDArray[np.float32]]], None] = lambda streams: None,
        routings: Sequence[Routing] = (),
    ) -> Iterator[NDArray[np.float32]]:
        """For each row in turn, its logits at the given positions.

        `watch` sees every row's residual stream before the first layer, and after each. With
        `routings`, each row's routers run under its own.
        """
        with torch.no_grad():
            states = self._embed(rows, len(self._layers))
            for state, routing in zip(states, routings, strict=False):
                state.routing = routing
            watch([state.hidden[0].numpy() for state in states])
            for index, layer in enumerate(self._layers):
                progress("Running PyTorch", index, len(self._layers))
                self._advance(states, index, layer)
                watch([state.hidden[0].numpy() for state in states])
            progress("Running PyTorch", len(self._layers), len(self._layers))
            wanted = [state.hidden[0, at] for state, at in zip(states, positions, strict=True)]
            del states
        yield from self._finish(wanted)

    def _load_what_stays(self) -> None:
        """The small parameters around the layers, and any buffers that the files hold."""
        in_layers = set(self._layers.modules())
        streamed = {(part, "weight") for part in (*self._tables, self._head)}
        for part in self._paths.keys() - in_layers:
            for name in _own_parameters(part):
                if (part, name) not in streamed:
                    self._load(part, name)
        self._stored.fill_buffers(self.module)

    def _advance(self, states: list[_RowState], index: int, layer: Any) -> None:
        routes = has_router(layer)
        with self._loaded(layer), packed(layer, rows_are_pooled=not routes):
            outputs = (_routed_outputs if routes else _pooled_outputs)(states, index, layer)
            for state, output in zip(states, outputs, strict=True):
                state.hidden = output[0] if isinstance(output, tuple) else output

    def _try_first_layer(self) -> Any:
        """Its output for one token. Code that alters weights as it runs is caught here."""
        [row] = self._embed([[0]], layers=1)
        for table in self._tables:
            _drop(table, "weight")
        with torch.no_grad(), self._loaded(self._layers[0]):
            output = row.run(0, self._layers[0])
            check_weights(self.module, self._stored)
        return output

    def _embed(self, rows: list[list[int]], layers: int) -> list[_RowState]:
        # A table holds only the tokens in use, and the rows are renumbered to match.
        used = sorted({token for row in rows for token in row})
        for table in self._tables:
            name, width = f"{self._paths[table]}.weight", table.embedding_dim
            table.weight = blocks.frozen(blocks.read_table_rows(self._stored, name, width, used))
            table.padding_idx = None
        places = {token: place for place, token in enumerate(used)}
        states = [self._record(torch.tensor([[places[t] for t in row]]), layers) for row in rows]
        for table in self._tables:  # One row serves the passes over the head.
            table.weight = blocks.frozen(table.weight[:1].clone())
        return states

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
        for group in blocks.groups([len(row) for row in hidden], room):
            yield from self._run_head(hidden[group])

    def _run_head(self, group: list[torch.Tensor]) -> list[NDArray[np.float32]]:
        joined = torch.cat(group)[None]
        with torch.no_grad():
            output = self._forward(torch.zeros(1, 1, dtype=torch.long), lambda *_, **__: joined)
        return [part.numpy() for part in output.logits[0].split([len(row) for row in group])]

    def _forward(self, input_ids: torch.Tensor, stand_in: Callable[..., torch.Tensor]) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(*args, **kwargs)
            return (hidden,) if self._layers_return_tuples else hidden

        with blocks.standing_in(self._layers, forward):
            return self.module(input_ids=input_ids, use_cache=False, return_dict=True)

    @contextmanager
    def _loaded(self, layer: Any) -> Iterator[None]:
        slots = [(part, name) for part in layer.modules() for name in _own_parameters(part)]
        for part, name in slots:
            self._load(part, name)
        yield
        for part, name in slots:
            _drop(part, name)

    def _load(self, part: Any, name: str) -> None:
        setattr(part, name, blocks.frozen(self._stored.read(f"{self._paths[part]}.{name}")))


def _routed_outputs(states: list[_RowState], index: int, layer: Any) -> Iterator[Any]:
    """Rows take turns, since only one `Routing` can watch at a time."""
    runs, experts = [partial(one.run_routed, index, layer) for one in states], find_experts(layer)
    return (run() for run in runs) if experts is None else run_together(experts, runs)


def _pooled_outputs(states: list[_RowState], index: int, layer: Any) -> Iterator[Any]:
    runs = [partial(one.run, index, layer) for one in states]
    with pooled(layer):
        yield from in_lockstep(runs, [one.hidden.shape[1] for one in states], _POOLED_TOKENS)


def _drop(part: Any, name: str) -> None:
    setattr(part, name, blocks.frozen(getattr(part, name).to("meta")))


def _own_parameters(part: Any) -> list[str]:
    return [name for name, _ in part.named_parameters(recurse=False)]

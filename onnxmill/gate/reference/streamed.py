"""Makes a model read each large weight as it needs it, and keep as many as there is room for."""

from typing import Any

import torch

from onnxmill.gate.reference import blocks
from onnxmill.gate.reference.experts import find_experts, stream_experts
from onnxmill.gate.reference.parameters import StoredParameters
from onnxmill.gate.reference.weights import WeightFiles


class _KeptParameters(StoredParameters):
    """Every pass reads the same weights in turn, so keeping the first is as good as any choice."""

    def __init__(self, module: Any, files: WeightFiles, room: int) -> None:
        super().__init__(module, files)
        self._room = room
        self._kept: dict[tuple[str, int | None, int | None], torch.Tensor] = {}

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        key = name, rows.start, rows.stop
        if key in self._kept:
            return self._kept[key]
        tensor = super().read(name, rows)
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._kept[key] = tensor
        return tensor


def stream_weights(module: Any, files: WeightFiles, room: int) -> None:
    """`module` has its parameters on the meta device. It keeps up to `room` bytes of them."""
    stored, kept = StoredParameters(module, files), _KeptParameters(module, files, room)
    paths = {part: path for path, part in module.named_modules()}
    for layer in module.base_model.layers:
        if (experts := find_experts(layer)) is not None:
            stream_experts(experts, kept, paths[experts])
        blocks.split_mlp_positions(layer)

    for part, path in paths.items():
        small = {name for name, _ in part.named_parameters(recurse=False)}
        if type(part) is torch.nn.Linear:
            blocks.stream_linear(part, kept, f"{path}.weight")
            small.remove("weight")
        elif isinstance(part, torch.nn.Embedding):
            _stream_table(part, stored, f"{path}.weight")
            small.remove("weight")
        for name in small:
            setattr(part, name, blocks.frozen(stored.read(f"{path}.{name}")))
    stored.fill_buffers(module)


def _stream_table(table: Any, stored: StoredParameters, name: str) -> None:
    """It holds only the tokens of a call, which are renumbered to match."""
    look_up, table.padding_idx = table.forward, None

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        used, places = tokens.unique(return_inverse=True)
        rows = blocks.read_table_rows(stored, name, table.embedding_dim, used.tolist())
        table.weight = blocks.frozen(rows)
        return look_up(places)

    table.forward = forward

"""Stand-ins that compute what a part of the model does, a block at a time."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from onnxmill.gate.reference.parameters import StoredParameters

BLOCKWISE_ATTENTION = "onnxmill_blocks"
# No temporary tensor that we can split holds more floats than this (64 MB).
BLOCK_FLOATS = 1 << 24
_MLP_POSITIONS = 1024
# Reading past this many floats of a table costs about as much as opening its file again.
_GAP_FLOATS = 1 << 18


def spans(length: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def groups(lengths: Sequence[int], room: int) -> Iterator[slice]:
    """Neighbours whose lengths fit the room together, or else one alone."""
    start = 0
    for end in range(1, len(lengths) + 1):
        if end == len(lengths) or sum(lengths[start : end + 1]) > room:
            yield slice(start, end)
            start = end


def frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


@contextmanager
def standing_in(modules: Collection[Any], forward: Callable[..., Any]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in modules}
    for module in modules:
        module.forward = forward
    try:
        yield
    finally:
        for module, stand_in in earlier.items():
            del module.forward
            if stand_in:
                module.forward = stand_in


def _attend_in_blocks(
    module: Any,
    query: torch.Tensor,  # [1, heads, S, head_size]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,  # [1, 1, S, keys], made by transformers
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The family's own eager attention, with its softcap or sinks, on some queries at a time."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    _, heads, length, _ = query.shape
    outputs = [
        eager(module, query[:, :, span], key, value, attention_mask[:, :, span], **options)[0]
        for span in spans(length, BLOCK_FLOATS // (heads * key.shape[2]))
    ]
    return torch.cat(outputs, dim=1), None  # [1, S, heads, head_size]


AttentionInterface.register(BLOCKWISE_ATTENTION, _attend_in_blocks)
AttentionMaskInterface.register(BLOCKWISE_ATTENTION, eager_mask)


def split_mlp_positions(layer: Any) -> None:
    """Make a dense MLP, which treats every position alike, take a long row in pieces."""
    for name, mlp in layer.named_children():
        if name in ("mlp", "feed_forward") and not hasattr(mlp, "experts"):
            mlp.forward = partial(_in_pieces, mlp.forward)


def _in_pieces(forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    return torch.cat([forward(part) for part in hidden.split(_MLP_POSITIONS, 1)], 1)


def stream_linear(linear: Any, stored: StoredParameters, name: str) -> None:
    """Make a linear layer read its weight from the files, some rows at a time."""

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        output = hidden.new_empty(*hidden.shape[:-1], linear.out_features)
        for span in spans(linear.out_features, BLOCK_FLOATS // linear.in_features):
            output[..., span] = hidden @ stored.read(name, span).T
        return output if linear.bias is None else output + linear.bias

    linear.forward = forward


def read_table_rows(
    stored: StoredParameters, name: str, width: int, ids: list[int]
) -> torch.Tensor:
    """Rows `ids` (sorted) of an embedding table, read in runs of near neighbours."""
    runs = [ids[:1]]
    for previous, token in pairwise(ids):
        is_near = (token - previous) * width <= _GAP_FLOATS
        if is_near and (token - runs[-1][0]) * width < BLOCK_FLOATS:
            runs[-1].append(token)
        else:
            runs.append([token])
    return torch.cat(
        [stored.read(name, slice(run[0], run[-1] + 1))[torch.tensor(run) - run[0]] for run in runs]
    )

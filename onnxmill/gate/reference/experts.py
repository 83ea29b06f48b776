"""Runs a layer's experts with one of them in memory at a time, and reads each only once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from onnxmill.gate.reference.blocks import standing_in
from onnxmill.gate.reference.parameters import CONVERTS_WEIGHTS, StoredParameters

# The routing masks and a busy expert's products grow with the tokens in a call.
_CALL_TOKENS = 8192


@dataclass(frozen=True)
class _StoredStack:
    """In place of a parameter [experts, …], which transformers' eager code only ever indexes."""

    stored: StoredParameters
    name: str

    def __getitem__(self, expert: torch.Tensor) -> torch.Tensor:
        return self.stored.read(self.name, slice(int(expert), int(expert) + 1))[0]


class _ExpertsReachedError(Exception):
    """Leaves a layer's `forward` once it has routed its tokens."""


def has_router(layer: Any) -> bool:
    # In transformers 4.57, Granite's layer has no part that is named `experts`.
    return any(hasattr(part, name) for part in layer.modules() for name in ("experts", "router"))


def find_experts(layer: Any) -> Any:
    """The module that holds the stacks, if any. Before transformers 5 there is no common one."""
    found = (part for path, part in layer.named_modules() if path.split(".")[-1] == "experts")
    return next(found, None) if CONVERTS_WEIGHTS else None


def stream_experts(experts: Any, stored: StoredParameters, path: str) -> None:
    experts.config._experts_implementation = "eager"
    for name, parameter in list(experts.named_parameters(recurse=False)):
        if parameter.ndim == 3:
            delattr(experts, name)
            setattr(experts, name, _StoredStack(stored, f"{path}.{name}"))


def run_together(experts: Any, runs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """The result of each run of a layer, with its experts called for all of them at once.

    Each run goes as far as the experts, and then starts again with their output at hand.
    """
    calls: list[tuple[torch.Tensor, ...]] = []  # hidden states, choices and weights, by token

    def pause(*inputs: torch.Tensor) -> None:
        calls.append(inputs)
        raise _ExpertsReachedError

    with standing_in([experts], pause):
        for run in runs:
            with suppress(_ExpertsReachedError):
                run()
    lengths = [len(hidden) for hidden, *_ in calls]
    joined = [torch.cat(parts).split(_CALL_TOKENS) for parts in zip(*calls, strict=True)]
    calls.clear()
    outputs = torch.cat([experts(*block) for block in zip(*joined, strict=True)])

    by_run = iter(outputs.split(lengths))
    with standing_in([experts], lambda *_: next(by_run)):
        yield from (run() for run in runs)

"""Lets several calls of a model share each matrix product, so that a weight is read once for all.

Each call has one row, with its own cache and no padding, and runs in a greenlet. At a pooled
module it waits for the others. The module then takes the tokens of all of them at once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

from onnxmill.gate.reference.blocks import groups, standing_in
from onnxmill.gate.reference.experts import find_experts

Result = TypeVar("Result")


class _Pause(NamedTuple):
    place: int  # of the module in the model
    forward: Callable[..., torch.Tensor]
    inputs: tuple[torch.Tensor, ...]  # each with its tokens on the first axis


def pool_products(model: Any) -> None:
    """From now on the model runs only under `in_lockstep`."""
    for part, forward in _pooled_forwards(model):
        part.forward = forward


@contextmanager
def pooled(layer: Any) -> Iterator[None]:
    """The same, for a while."""
    with ExitStack() as stack:
        for part, forward in _pooled_forwards(layer):
            stack.enter_context(standing_in([part], forward))
        yield


def _pooled_forwards(model: Any) -> Iterator[tuple[Any, Callable[..., torch.Tensor]]]:
    experts = {find_experts(part) for part in model.modules() if hasattr(part, "experts")}
    for place, part in enumerate(model.modules()):
        wait = partial(_wait, place, part.forward)
        if part in experts:
            yield part, wait
        elif type(part) is torch.nn.Linear:
            yield part, partial(_by_token, wait)


def in_lockstep(
    calls: Sequence[Callable[[], Result]], tokens: Sequence[int], room: int
) -> Iterator[Result]:
    """Each call's result. Neighbours go together while their `tokens` fit the room."""
    for group in groups(tokens, room):
        yield from _together(calls[group])


def _together(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    latest = {runner: runner.switch() for runner in map(greenlet, calls)}
    while pauses := {runner: pause for runner, pause in latest.items() if not runner.dead}:
        # Those that are furthest behind go first, and so catch up with the rest.
        place, forward, _ = min(pauses.values(), key=lambda pause: pause.place)
        inputs = {runner: one.inputs for runner, one in pauses.items() if one.place == place}
        joined = forward(*map(torch.cat, zip(*inputs.values(), strict=True)))
        outputs = joined.split([len(first) for first, *_ in inputs.values()])
        for runner, output in zip(inputs, outputs, strict=True):
            latest[runner] = runner.switch(output)
    return list(latest.values())


def _wait(place: int, forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    return getcurrent().parent.switch(_Pause(place, forward, inputs))


def _by_token(forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    return forward(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])

"""Has a child process answer some requests, and brings their outcomes back as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxmill.engine.completion import Completion
from onnxmill.engine.generation import Generation, Outcome
from onnxmill.engine.request import Request
from onnxmill.errors import RequestError
from onnxmill.progress import Progress
from onnxmill.system.isolation import run_isolated


@dataclass(frozen=True)
class _Refusal:
    message: str
    code: str
    param: str | None


Answers: TypeAlias = list[Completion | _Refusal]


def answer_isolated(
    answer: Callable[..., Answers],
    requests: Sequence[Request],
    *arguments: object,
    progress: Progress,
) -> list[Outcome]:
    """The child calls `answer(requests, *arguments, progress)`, which ends in `collect`."""
    # No score needs them, and a token's bytes need not be text.
    plain = [request.model_copy(update={"logprobs": None}) for request in requests]
    return [
        one if isinstance(one, Completion) else RequestError(one.message, one.code, one.param)
        for one in run_isolated(answer, plain, *arguments, progress=progress)
    ]


def collect(
    generation: Generation[int], requests: Sequence[Request], activity: str, progress: Progress
) -> Answers:
    outcomes: dict[int, Outcome] = {}
    progress(activity, 0, len(requests))
    for finished in filter(None, generation.run(enumerate(requests))):
        outcomes.update(finished)
        progress(activity, len(outcomes), len(requests))
    return [
        one if isinstance(one, Completion) else _Refusal(str(one), one.code, one.param)
        for _, one in sorted(outcomes.items())
    ]

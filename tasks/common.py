"""What all stages share: retries, timeouts, progress, and states that say what went wrong."""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast
from uuid import UUID

from prefect import State, Task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed
from prefect.utilities.timeout import timeout as interrupt_after

from onnxmill.errors import BadInputError, GateRefusalError, OnnxmillError, PassingFaultError
from onnxmill.progress import Progress, TimeLeft, terminal_progress
from onnxmill.tasks.logs import log_outcome, quieten_this_run, set_up_logs
from onnxmill.tasks.outage import BestEffortSender, keep_runs_that_lose_their_lease

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS = [10.0, 60.0, 300.0]
# `--watch` prints a line for each update of a bar, so one that has hardly moved waits longer.
_SECONDS_BETWEEN_UI_UPDATES = 3
_SECONDS_BETWEEN_SMALL_UPDATES = 60
_SMALL_STEP_PERCENT = 10
_TIMEOUT_VARIABLE = "ONNXMILL_STAGE_TIMEOUT"

logger = logging.getLogger(__name__)


class StageTimeoutError(OnnxmillError):
    """A stage ran past its time limit."""


class _OutOfTimeError(TimeoutError):
    """Tells our limit from a socket's."""


_STATE_NAMES = {
    GateRefusalError: "Refused",
    BadInputError: "BadInput",
    StageTimeoutError: "TimedOut",
}


def is_passing_fault(_task: Any, _run: Any, state: State[Any]) -> bool:
    """The retry condition: a refusal, bad input or a bug would only happen again."""
    if passing := isinstance(state.data, PassingFaultError):
        logger.warning("%s Trying again shortly.", state.data)
    return passing


def stage(name: str, timeout: timedelta | None) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Makes a task that retries passing faults, and leaves it to storage to say what is done."""

    def decorate(work: Callable[P, R]) -> Task[P, R]:
        @functools.wraps(work)
        def work_in_time(*args: P.args, **kwargs: P.kwargs) -> R:
            with _time_limit(name, timeout):
                return work(*args, **kwargs)

        return Task(
            work_in_time,
            name=name,
            task_run_name=name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_DELAYS),
            retry_delay_seconds=RETRY_DELAYS,
            retry_condition_fn=is_passing_fault,
        )

    return decorate


@contextmanager
def _time_limit(name: str, usual: timedelta | None) -> Iterator[None]:
    """A task's own timeout is fixed at import, and fails without naming the stage."""
    seconds = usual.total_seconds() if usual else None
    if chosen := os.environ.get(_TIMEOUT_VARIABLE):
        if not chosen.isdecimal() or not int(chosen):
            raise BadInputError(f"{_TIMEOUT_VARIABLE} must be a number of seconds, not {chosen!r}.")
        seconds = int(chosen)
    try:
        with interrupt_after(seconds, _OutOfTimeError):
            yield
    except _OutOfTimeError:
        raise StageTimeoutError(
            f"The {name} stage was stopped after {seconds:,.0f} seconds. Run again to resume; "
            f"if it needs longer, set {_TIMEOUT_VARIABLE} to more seconds."
        ) from None


def with_failure_states(run: Callable[P, R]) -> Callable[P, R]:
    """Goes under `@flow`: our errors end the run in a state whose message is theirs alone.

    Whoever called the flow still gets the exception.
    """

    @functools.wraps(run)
    def run_and_explain(*args: P.args, **kwargs: P.kwargs) -> Any:
        quieten_this_run()
        try:
            return run(*args, **kwargs)
        except OnnxmillError as error:
            log_outcome(str(error), logging.ERROR)
            names = (name for kind, name in _STATE_NAMES.items() if isinstance(error, kind))
            return Failed(name=next(names, "Failed"), message=str(error), data=error)

    return run_and_explain


def completed(result: R, text: str) -> R:
    """For a flow to return: the run logs `text`, and a deployment's run ends with that message."""
    log_outcome(text)
    context = FlowRunContext.get()
    if context and context.flow_run and context.flow_run.deployment_id:
        return cast(R, Completed(message=text, data=result))
    return result


def require_lasting_paths(store: str | None, **locations: str) -> None:
    """A worker deletes the folder that a run starts in, so nothing may be relative to it."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.work_pool_name):
        return
    store = store or os.environ.get("ONNXMILL_STORE")
    for parameter, location in {"store": store, **locations}.items():
        if not location or not is_lasting(location):
            raise BadInputError(
                f"On a worker, `{parameter}` must be s3://… or an absolute path on a disk that "
                f"outlives the run. It is {repr(location) if location else 'not set'}."
            )


def is_lasting(location: str) -> bool:
    return "://" in location or Path(location).is_absolute()


def run_progress() -> Progress:
    """A `Progress` for the current task: one bar in Prefect's UI, and the terminal's if any."""
    terminal = terminal_progress.get()
    bar: UUID | None = None
    last_update, drawn = float("-inf"), 0.0
    courier, time_left = BestEffortSender(), TimeLeft()

    def draw(activity: str, percent: float) -> None:
        nonlocal bar, drawn
        if bar is None:
            bar = cast(UUID, create_progress_artifact(percent, description=activity))
        else:
            update_progress_artifact(bar, percent, description=activity)
        drawn = percent

    def update(activity: str, done: int, total: int) -> None:
        nonlocal last_update
        terminal(activity, done, total)
        left = time_left.text(activity, done, total)
        percent = min(100.0, 100 * done / total) if total else 0.0
        small = abs(percent - drawn) < _SMALL_STEP_PERCENT
        pause = _SECONDS_BETWEEN_SMALL_UPDATES if small else _SECONDS_BETWEEN_UI_UPDATES
        just_finished = drawn < percent == 100
        if not just_finished and time.monotonic() - last_update < pause:
            return
        courier.send(lambda: draw(f"{activity}, {left}" if left else activity, percent))
        last_update = time.monotonic()

    return update


set_up_logs()
keep_runs_that_lose_their_lease()

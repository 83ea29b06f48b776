"""How the library tells a terminal or Prefect's UI how far it has come."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeAlias

# (what is being done, units done, units in all)
Progress: TypeAlias = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """The `Progress` for callers that show none."""


# Where tasks find the terminal's display, when a command runs their flow.
terminal_progress: ContextVar[Progress] = ContextVar("terminal_progress", default=silent)


class TimeLeft:
    """Follows a `Progress`. The rate counts from the first unit that this run finishes, which
    leaves out earlier runs, the loading of a model and the filling of a batch."""

    _SETTLING_SECONDS = 3

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._work: tuple[str, int] | None = None
        self._first = 0
        self._began: float | None = None

    def text(self, activity: str, done: int, total: int) -> str:
        """Such as "4 min left", or empty while that is unknown."""
        now = self._clock()
        if self._work != (activity, total) or done < self._first:
            self._work, self._first, self._began = (activity, total), done, None
        if not self._first < done < total:
            return ""
        if self._began is None:
            self._first, self._began = done, now
        if (elapsed := now - self._began) < self._SETTLING_SECONDS:
            return ""
        return f"{duration(elapsed * (total - done) / (done - self._first))} left"


def duration(seconds: float) -> str:
    """No more exact than an estimate can be."""
    if seconds < 100:
        return f"{round(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"

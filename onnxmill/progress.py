"""How the library tells a terminal or Prefect's UI how far it has come."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeAlias

# (what is being done, units done, units in all)
Progress: TypeAlias = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """The `Progress` for callers that show none."""


# Where tasks find the terminal's display, when a command runs their flow.
terminal_progress: ContextVar[Progress] = ContextVar("terminal_progress", default=silent)

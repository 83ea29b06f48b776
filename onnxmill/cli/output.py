"""What commands show: one result on stdout, and logs and progress on stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

import typer

from onnxmill.config.runtime import STORE_HELP
from onnxmill.progress import Progress, TimeLeft, terminal_progress

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
StoreOption = Annotated[
    str | None,
    typer.Option(
        help=STORE_HELP,
        envvar="ONNXMILL_STORE",
        show_default="a folder in your data directory",
    ),
]

_SECONDS_BETWEEN_LINES = 10
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a model or a file, with nothing left that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_result(result: Mapping[str, object], text: str, as_json: bool) -> None:
    print(json.dumps(result, default=str) if as_json else printable(text), flush=True)


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print_note(prefix + record.getMessage())


def show_logs() -> None:
    """Sends what the `onnxmill.*` loggers say to stderr, as plain sentences."""
    logger = logging.getLogger("onnxmill")
    if not any(isinstance(handler, _Notes) for handler in logger.handlers):
        logger.addHandler(_Notes())
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Shows the progress of the flows run in the block, and of calls given the yielded value."""
    with _bar() if sys.stderr.isatty() else _lines() as progress:
        token = terminal_progress.set(progress)
        try:
            yield progress
        finally:
            terminal_progress.reset(token)


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.SpinnerColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeElapsedColumn(),
        rich.TextColumn("{task.fields[left]}", style="progress.remaining"),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bar, time_left = bars.add_task("Starting", total=None, left=""), TimeLeft()

    def update(activity: str, done: int, total: int) -> None:
        left = time_left.text(activity, done, total)
        bars.update(
            bar, description=printable(activity), completed=done, total=total or None, left=left
        )

    with bars:
        yield update


@contextmanager
def _lines() -> Iterator[Progress]:
    """For a log file: a line now and then."""
    last_line, time_left = time.monotonic(), TimeLeft()

    def update(activity: str, done: int, total: int) -> None:
        nonlocal last_line
        left = time_left.text(activity, done, total)
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            count = f"{done:,} of {total:,}" if total else f"{done:,}"
            print_note(f"  {activity}: {count}" + (left and f", {left}"))

    yield update

"""Runs the engine in a child process, so that a crash loses no finished row and can be traced.

Only a parent that sees its child die can tell a row that crashes the engine from a machine that
was switched off. Markers in storage could not.
"""

import logging
import os
import selectors
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeAlias

from onnxmill.batch.job import JobIdentity
from onnxmill.batch.lines import OutputLine, line_formatter
from onnxmill.config.runtime import RuntimeSettings
from onnxmill.errors import CRASHED, OnnxmillError
from onnxmill.prompts.rows import PromptRow, RowError
from onnxmill.system.children import Child

_ROWS_PER_MESSAGE = 64
_TICK_SECONDS = 0.25
# Once could be chance, such as the system killing the largest process to free memory.
_CRASHES_TO_BLAME = 2

# A row's index, and its line in a block.
PendingRow: TypeAlias = tuple[int, bytes]
# Lines as they finish, and None after each tick without one, so that the caller can save or stop.
OutputLines: TypeAlias = Generator[OutputLine | None, None, None]

logger = logging.getLogger(__name__)


class _CrashError(Exception):
    """The child died."""


class Supervisor:
    def __init__(
        self, folder: Path, runtime: RuntimeSettings, processors: frozenset[int] | None = None
    ) -> None:
        self._processors = processors
        self._setup = (folder, runtime)
        self._child: _EngineChild | None = None

    def answer(self, rows: Iterator[PendingRow], job: JobIdentity) -> OutputLines:
        while True:
            taken: dict[int, bytes] = {}
            try:
                return (yield from self._run(rows, taken, job))
            except _CrashError as crash:
                logger.warning("The engine %s. Unfinished rows run again: %d.", crash, len(taken))
            # Halving finds a guilty row in a few restarts, and runs the others in batches.
            suspects = list(taken.items())
            if len(suspects) == 1:
                yield from self._try_alone(suspects[0], job)
            elif suspects:
                middle = len(suspects) // 2
                yield from self.answer(iter(suspects[:middle]), job)
                yield from self.answer(iter(suspects[middle:]), job)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _try_alone(self, suspect: PendingRow, job: JobIdentity) -> OutputLines:
        for _ in range(_CRASHES_TO_BLAME):
            taken: dict[int, bytes] = {}
            rows = iter([suspect])
            try:
                return (yield from self._run(rows, taken, job))
            except _CrashError as crash:
                if not taken and next(rows, None) is None:
                    return  # it was answered first
                fault = RowError(code=CRASHED, message=f"With this row alone, the engine {crash}.")
        yield line_formatter(job).error(
            suspect[0], PromptRow.model_validate_json(suspect[1]), fault
        )

    def _run(
        self, rows: Iterator[PendingRow], taken: dict[int, bytes], job: JobIdentity
    ) -> OutputLines:
        """`taken` holds the rows that the child has been given and has not answered."""
        try:
            child = self._child or (yield from self._start())
            child.send(job)
            while (message := child.receive()) != "idle":
                if message == "more":
                    batch = list(islice(rows, _ROWS_PER_MESSAGE))
                    taken.update(batch)
                    child.send(batch)
                    continue
                if message is not None:
                    del taken[message.row]
                yield message
        except BaseException:
            self.close()  # it is dead, or busy with rows that nobody is waiting for
            raise

    def _start(self, tries: int = 2) -> Generator[None, None, "_EngineChild"]:
        child = self._child = _EngineChild(self._processors)
        try:
            child.send(self._setup)
            while child.receive() is None:
                yield None
        except _CrashError as crash:
            self.close()
            if tries == 1:
                raise OnnxmillError(f"While it loaded the model, the engine {crash}.") from None
            return (yield from self._start(tries - 1))
        return child


class _EngineChild(Child):
    def __init__(self, processors: frozenset[int] | None) -> None:
        self._connection, theirs = Pipe()
        self._ready = selectors.PollSelector()
        self._ready.register(self._connection, selectors.EVENT_READ)
        with theirs:
            descriptor = theirs.fileno()
            super().__init__("onnxmill.batch.engine_child", str(descriptor), pass_fds=[descriptor])
        # Before it loads the model, so that the weights go to the memory of those cores' node.
        if processors and sys.platform == "linux":
            with suppress(OSError):
                os.sched_setaffinity(self.process.pid, processors)

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` gets its last answers, then sees it is dead
            self._connection.send(message)

    def receive(self) -> Any:
        """The next message, or None if there is none for a moment."""
        try:
            message = self._connection.recv() if self._ready.select(_TICK_SECONDS) else None
        except (EOFError, OSError):
            hint = " (--memory sets what it uses)" if self.was_killed() else ""
            raise _CrashError(self.cause_of_death() + hint) from None
        if isinstance(message, OnnxmillError):
            raise message
        return message

    def close(self) -> None:
        super().close()
        self._connection.close()

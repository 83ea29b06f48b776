"""Child processes that keep a log, end with their parent, and can say why they died."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


class Child:
    """Runs a module, which must call `exit_with_parent`. `options` are those of `Popen`.

    Not `multiprocessing.Process`: a Dask worker is a daemon, and may have none.
    """

    def __init__(self, module: str, *arguments: str, log: Path | None = None, **options: Any):
        self._log = log.open("w+b") if log else tempfile.TemporaryFile()  # noqa: SIM115
        options.setdefault("stdout", self._log)
        # With -P, a file in the current folder cannot stand in for one of our modules.
        command = [sys.executable, "-P", "-m", module, *arguments]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._log, **options)

    def close(self) -> None:
        with self._log, suppress(BrokenPipeError), self.process:
            self.process.kill()

    def output(self) -> str:
        """All that it wrote to its log, once it has ended."""
        self.process.wait()
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip()

    def was_killed(self) -> bool:
        return self.process.wait() == -signal.SIGKILL

    def cause_of_death(self) -> str:
        """The rest of a sentence whose subject is the process."""
        if self.was_killed():
            return "was killed, most likely for lack of memory"
        if (code := self.process.returncode) < 0:
            return f"crashed ({signal.strsignal(-code)})"
        last_line = self.output().rpartition("\n")[2]
        return f"failed ({last_line[:500] or f'exit code {code}'})"


def exit_with_parent(clean_up: Callable[[], object] = lambda: None) -> None:
    """The child's side. The parent holds stdin's other end, which closes however it ends."""
    lifeline = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:  # A library's question would wait for ever.
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

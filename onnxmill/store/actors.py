"""Who is at work in this process, for a tag's history."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

import psutil

from onnxmill.system.versioned import Frozen


class Run(Frozen):
    """A Prefect flow run."""

    id: str
    name: str
    deployment: str | None = None


_run = ContextVar[Run | None]("run", default=None)


class Actor(Frozen):
    """As the process itself tells it. Only the storage's own access log can prove it."""

    name: str
    run: Run | None = None

    @classmethod
    def current(cls) -> Self:
        # Unlike `getpass`, psutil also names a container's user who has no account.
        account = f"{psutil.Process().username()}@{socket.gethostname()}"
        name = os.environ.get("ONNXMILL_ACTOR") or account
        return cls(name=name.encode(errors="replace").decode(), run=_run.get())

    def __str__(self) -> str:
        if self.run is None:
            return self.name
        deployment = f" of {self.run.deployment}" if self.run.deployment else ""
        return f"{self.name}, in run {self.run.name}{deployment}"


@contextmanager
def acting_in(run: Run | None) -> Iterator[None]:
    """Tags that move within the block name this run."""
    token = _run.set(run)
    try:
        yield
    finally:
        _run.reset(token)

"""Locks between processes. The kernel drops them when their holder dies, however it dies.

Not `filelock`, whose `flock` is never shared, and whose shared lock is an SQLite database.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxmill.store.disk import explained, open_with_folder


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold the lock on the file `path`. Without `wait`, yields False if another holds it.

    An exclusive holder may delete the file and its folder, so locks do not pile up.
    """
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        with explained(path):
            file = open_with_folder(path, "a+b")
        with file:
            with explained(path):
                got = _take(file.fileno(), mode)
            # A lock on a file that was deleted while we waited for it protects nothing.
            if not got or _still_there(file.fileno(), path):
                yield got
                return


def _take(descriptor: int, mode: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, mode)
        return True
    return False


def _still_there(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False

"""Folders that a process holds while it lives, and that are cleared away once it is gone."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxmill.errors import OnnxmillError
from onnxmill.store.disk import explained
from onnxmill.store.locks import locked
from onnxmill.system.paths import work_dir

_PREFIX = "onnxmill-work-"
_RANDOM_BYTES = 6


@contextmanager
def work_folder(parent: Path | None = None) -> Iterator[Path]:
    """A fresh folder, removed at the end. Those of runs that were killed are removed first."""
    parent = (parent or work_dir()).expanduser().absolute()
    for lock in parent.glob(f"{_PREFIX}{'[0-9a-f]' * 2 * _RANDOM_BYTES}.lock"):
        # In a shared folder, some belong to other users.
        with suppress(OnnxmillError, OSError):
            remove_if_unused(lock.with_suffix(""))
    folder = parent / f"{_PREFIX}{secrets.token_hex(_RANDOM_BYTES)}"
    with locked(lock_of(folder)):
        try:
            with explained(folder):
                folder.mkdir(mode=0o700)
            yield folder
        finally:
            _remove(folder)


def lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def remove_if_unused(folder: Path) -> bool:
    with locked(lock_of(folder), wait=False) as unused:
        if unused:
            _remove(folder)
        return unused


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # If anything is left, the lock file stays too, and the next sweep tries again.
    if not folder.exists():
        with suppress(OSError):
            lock_of(folder).unlink()

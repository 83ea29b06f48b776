"""Removing the half-downloaded files that our killed runs left in the Hub's cache.

The Hub's client gives each download a file of its own, and never goes on with an earlier one.
Other programs share that cache, so a run notes which file is its own, and holds the note's lock
while it lives.
"""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from onnxmill.errors import OnnxmillError
from onnxmill.store.locks import locked
from onnxmill.system.paths import cache_dir

_PREFIX = "hub-download-"
# Clients that can resume use a name without the random part, and those files do not pile up.
_ONE_DOWNLOADS_FILE = re.compile(r".+\.[0-9a-f]{8}\.incomplete")
# None of this is worth failing a download for.
_FAULTS = (OnnxmillError, OSError, psutil.Error)


@contextmanager
def noted_download() -> Iterator[Callable[[], None]]:
    """Yields what to call once the client has opened its file."""
    note = cache_dir() / "sources" / f"{_PREFIX}{secrets.token_hex(6)}.lock"

    def note_open_files() -> None:
        with suppress(*_FAULTS):
            paths = (file.path for file in psutil.Process().open_files())
            note.write_bytes(b"\0".join(map(os.fsencode, filter(_is_partial, paths))))

    with ExitStack() as stack:
        with suppress(*_FAULTS):
            stack.enter_context(locked(note))
        try:
            yield note_open_files
        finally:
            # The client removes its own file on any exit that it lives to see.
            with suppress(OSError):
                note.unlink()


def remove_leftovers() -> None:
    for note in (cache_dir() / "sources").glob(f"{_PREFIX}*.lock"):
        with suppress(*_FAULTS), locked(note, wait=False) as is_dead:
            if is_dead:
                for path in filter(_is_partial, os.fsdecode(note.read_bytes()).split("\0")):
                    Path(path).unlink(missing_ok=True)
                note.unlink()


def _is_partial(path: str) -> bool:
    return _ONE_DOWNLOADS_FILE.fullmatch(path) is not None

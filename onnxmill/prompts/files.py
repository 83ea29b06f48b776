"""A job's input: one file or a folder of them, and the hash of what they hold."""

import hashlib
import io
import json
import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from onnxmill.errors import BadInputError, PassingFaultError
from onnxmill.prompts.readers.columns import quoted
from onnxmill.prompts.readers.detect import has_known_suffix
from onnxmill.store import Entry, Storage, open_storage, split_uri
from onnxmill.store.disk import explained
from onnxmill.store.folder import FolderStorage

logger = logging.getLogger(__name__)


class BadFileError(BadInputError):
    """A prompt file that cannot be read until somebody changes it."""


@dataclass(frozen=True)
class InputFile:
    storage: Storage
    name: str  # its key, which is its path within the input
    sha256: str | None = None

    def hashed(self) -> "InputFile":
        with self.storage.open(self.name) as stream:
            return replace(self, sha256=_Hashing(stream).finish())

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        """The bytes. Leaving the block checks them against `sha256`, if that is known."""
        with self.storage.open(self.name) as stream:
            hashing = _Hashing(stream)
            try:
                yield hashing
            except BadInputError as error:
                self._check(hashing)
                raise BadFileError(f"Cannot read {self.storage.uri(self.name)}. {error}") from None
            self._check(hashing)

    def _check(self, hashing: "_Hashing") -> None:
        if self.sha256 is not None and hashing.finish() != self.sha256:
            raise PassingFaultError(f"{self.storage.uri(self.name)} changed while it was read.")


def list_input(uri: str, split: str | None = None) -> list[InputFile]:
    storage, key = split_uri(uri)
    if key and storage.stat(key):
        return [InputFile(storage, key)]
    storage = open_storage(uri)
    entries, links = visible_files(storage)
    if links:
        logger.warning(
            "Skipped, as these links are broken, lead back up, or lead to a folder that is read "
            "already: %s.",
            quoted(links),
        )
    names = [entry.key for entry in entries]
    files = [InputFile(storage, name) for name in names if has_known_suffix(name)]
    others = [name for name in names if not has_known_suffix(name)]
    if not files:
        found = f" It holds only {quoted(others)}." if others else ""
        raise BadInputError(f"There is no prompt file at {uri}.{found} Check the path.")
    if others:
        logger.warning("Skipped, as their suffixes are not a prompt file's: %s.", quoted(others))
    return files


def visible_files(storage: Storage) -> tuple[list[Entry], list[str]]:
    """A folder's files that are not hidden, and the keys of the links that were not followed."""
    if not isinstance(storage, FolderStorage):
        return [entry for entry in storage.list() if not is_hidden(entry.key)], []
    keys, links = _keys_through_links(storage.root)
    return list(filter(None, map(storage.stat, keys))), links


def _keys_through_links(root: Path) -> tuple[list[str], list[str]]:
    """The keys of the files, and those of the links that lead nowhere, back up, or round again.

    A storage's own listing enters no linked folder, since it also tells what may be deleted.
    """
    keys: list[str] = []
    skipped: list[str] = []
    seen: set[Path] = set()
    # Real folders go first, so that a folder with two names is read under its own.
    waiting = deque([root] if root.is_dir() else [])
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real in seen or real in root.resolve().parents:
            skipped.append(folder.relative_to(root).as_posix())
            continue
        seen.add(real)
        with explained(folder):
            for path in sorted(folder.iterdir()):
                if is_hidden(key := path.relative_to(root).as_posix()):
                    continue
                if path.is_dir():
                    (waiting.append if path.is_symlink() else waiting.appendleft)(path)
                elif path.is_file():
                    keys.append(key)
                elif path.is_symlink():
                    skipped.append(key)
    return sorted(keys), sorted(skipped)


def is_hidden(key: str) -> bool:
    """Markers and scraps, such as `.DS_Store`, Spark's `_SUCCESS` and Excel's `~$book.csv`."""
    hidden = (".", "~$", "_SUCCESS", "_temporary", "_metadata", "__MACOSX")
    return key.endswith("/") or any(part.startswith(hidden) for part in key.split("/"))


def hash_input(files: list[InputFile]) -> tuple[list[InputFile], str]:
    """The files with their hashes, and one hash of them all. Names count, since ids hold them."""
    pool = ThreadPoolExecutor(8)
    try:
        files = list(pool.map(InputFile.hashed, files))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    listing = json.dumps([(file.name, file.sha256) for file in files])
    return files, hashlib.sha256(listing.encode()).hexdigest()


class _Hashing(io.RawIOBase):
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._digest = hashlib.sha256()
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._digest.update(data)
        self._position += len(data)
        return len(data)

    def finish(self) -> str:
        """Read what is left, and return the hash of it all."""
        while data := self._stream.read(2**20):
            self._digest.update(data)
        return self._digest.hexdigest()

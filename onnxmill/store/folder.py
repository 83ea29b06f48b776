"""Storage in a local folder."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from onnxmill.store.disk import PARTIAL_SUFFIX, atomic_file, copy_stream, explained
from onnxmill.store.storage import (
    Entry,
    MissingObjectError,
    OnBytes,
    Storage,
    Upload,
    check_key,
    check_prefix,
    ignore_bytes,
)


@dataclass(frozen=True)
class FolderStorage(Storage):
    root: Path

    def uri(self, key: str = "") -> str:
        return str(self.root / check_prefix(key))

    def child(self, prefix: str) -> "FolderStorage":
        return FolderStorage(self.root / check_prefix(prefix))

    def read(self, key: str) -> bytes:
        with self.open(key) as file, explained(self._path(key)):
            return file.read()

    def open(self, key: str, start: int = 0) -> BinaryIO:
        path = self._path(key)
        with explained(path):
            try:
                file = path.open("rb")
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise MissingObjectError(f"There is no file {path}.") from None
        if start:
            file.seek(start)
        return file

    def download(self, key: str, path: Path, on_bytes: OnBytes = ignore_bytes) -> None:
        with self.open(key) as source, atomic_file(path) as target:
            copy_stream(source, target, on_bytes)

    def write(self, key: str, data: bytes) -> None:
        with atomic_file(self._path(key)) as file:
            file.write(data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            with atomic_file(self._path(key), replace=False) as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def upload(self, key: str, path: Path, on_bytes: OnBytes = ignore_bytes) -> None:
        FolderStorage(path.parent).download(path.name, self._path(key), on_bytes)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with explained(path), suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        # As in a bucket, a folder goes with its last object.
        with suppress(OSError):
            for folder in Path(key).parents[:-1]:
                (self.root / folder).rmdir()

    def stat(self, key: str) -> Entry | None:
        path = self._path(key)
        with explained(path):
            try:
                status = path.stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
        if not stat.S_ISREG(status.st_mode):
            return None
        # `cp -p` and rsync can put the modification time back, but not the change time.
        stamp = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"
        return Entry(key, status.st_size, stamp, datetime.fromtimestamp(status.st_mtime, UTC))

    def list(self, prefix: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        entries = self._walk(check_prefix(prefix), recursive)
        return (entry for entry in entries if not entry.key.endswith(PARTIAL_SUFFIX))

    def folders(self, prefix: str = "") -> Iterator[str]:
        return (name[:-1] for name in self._names(check_prefix(prefix)) if name.endswith("/"))

    def unfinished_uploads(self, prefix: str = "") -> Iterator[Upload]:
        for entry in self._walk(check_prefix(prefix), recursive=True):
            if entry.key.endswith(PARTIAL_SUFFIX):
                yield Upload(entry.key, entry.stamp, entry.modified)

    def abort(self, upload: Upload) -> None:
        self.delete(upload.key)

    def _path(self, key: str) -> Path:
        return self.root / check_key(key)

    def _walk(self, folder: str, recursive: bool) -> Iterator[Entry]:
        for name in self._names(folder):
            key = f"{folder}/{name}" if folder else name
            if not name.endswith("/"):
                if entry := self.stat(key):
                    yield entry
            elif recursive:
                yield from self._walk(key[:-1], recursive)

    def _names(self, folder: str) -> Iterator[str]:
        """One folder's contents. Sub-folders end in a slash, so the order is that of S3 keys."""
        path = self.root / folder
        with explained(path):
            try:
                with os.scandir(path) as found:
                    names = [e.name + "/" * e.is_dir(follow_symlinks=False) for e in found]
            except (FileNotFoundError, NotADirectoryError):
                names = []
        return iter(sorted(names))

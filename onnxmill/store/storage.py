"""What every storage offers, and how it fails."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError

T = TypeVar("T")
logger = logging.getLogger(__name__)

# Told how many bytes of one file have been moved so far.
OnBytes: TypeAlias = Callable[[int], None]


def ignore_bytes(done: int) -> None:
    """The `OnBytes` for callers that show no progress."""


class MissingObjectError(BadInputError):
    """No object has this key."""


class DamagedObjectError(OnnxmillError):
    """The stored bytes are not the ones that were written."""


class TransitDamageError(PassingFaultError):
    """The bytes that arrived are not the ones that the server holds."""


class ObjectChangedError(OnnxmillError):
    """The object was replaced while it was being read."""


class AccessError(OnnxmillError):
    """The credentials or file permissions do not allow this."""


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    # Changes whenever the content does. It is no checksum: equal content may differ in it.
    stamp: str
    modified: datetime


@dataclass(frozen=True)
class Upload:
    """A write that has begun and not ended. It takes up room, and no listing shows it."""

    key: str
    upload_id: str
    # None where the server does not say.
    started: datetime | None


class Storage(ABC):
    """Objects under one root. Keys are relative and separated by `/`.

    Every write is atomic: a reader sees the old object or the new one, whenever the writer dies.
    A storage holds no connection, so it can be pickled and shared between threads.
    """

    @abstractmethod
    def uri(self, key: str = "") -> str: ...

    @abstractmethod
    def child(self, prefix: str) -> "Storage": ...

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def open(self, key: str, start: int = 0) -> BinaryIO:
        """A seekable stream, placed at byte `start`."""

    @abstractmethod
    def download(self, key: str, path: Path, on_bytes: OnBytes = ignore_bytes) -> None: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is free, and say whether this call took it."""

    @abstractmethod
    def upload(self, key: str, path: Path, on_bytes: OnBytes = ignore_bytes) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove the object, if there is one."""

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def list(self, prefix: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        """The objects in the folder `prefix`, sorted by key. Keys include the prefix."""

    @abstractmethod
    def folders(self, prefix: str = "") -> Iterator[str]:
        """The names of the folders directly in `prefix`."""

    @abstractmethod
    def unfinished_uploads(self, prefix: str = "") -> Iterator[Upload]: ...

    @abstractmethod
    def abort(self, upload: Upload) -> None: ...


def until_undamaged(read: Callable[[], T], attempts: int = 4) -> T:
    """Repeat a whole read for as long as its bytes are damaged on the way."""
    for _ in range(attempts - 1):
        with suppress(TransitDamageError):
            return read()
    return read()


def check_key(key: str) -> str:
    """Refuse a key that could name anything outside its storage's root."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise BadInputError(
            f"{key!r} cannot be used as a file name: it must be a relative path "
            "with no empty, '.' or '..' part. Rename it."
        )
    return key


def check_prefix(prefix: str) -> str:
    """A folder's key, without a closing slash. The root's is empty."""
    return check_key(prefix.removesuffix("/")) if prefix else ""


@contextmanager
def tidying(what_stays: str) -> Iterator[None]:
    """Clearing up must not fail the work: its fault becomes a warning of what is left behind."""
    try:
        yield
    except (OnnxmillError, OSError) as error:
        logger.warning("%s %s", what_stays, error)

"""Local files: faults that name a remedy, and writes that never leave half a file."""

import errno
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.store.storage import AccessError, OnBytes

PARTIAL_SUFFIX = ".onnxmill-partial"
BLOCK_BYTES = 1 << 20


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the file system's complaints about `path` into errors that name a remedy."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot use {path}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OnnxmillError(f"{cause} Free some disk space, then run again.") from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise AccessError(f"{cause} Change its permissions or choose another place.") from error
        if error.errno in (errno.ENOTDIR, errno.EEXIST, errno.EISDIR):
            raise BadInputError(
                f"{cause} A file is where a folder should be, or the reverse."
            ) from error
        raise OnnxmillError(cause) from error


@contextmanager
def atomic_file(path: Path, *, replace: bool = True) -> Iterator[BinaryIO]:
    """A file that appears at `path`, whole and on disk, only if the block ends well.

    Without `replace`, an existing file stays and `FileExistsError` is raised.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    with explained(path):
        file = open_with_folder(partial, "xb")
    try:
        with explained(path), file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with explained(path):
            placed = partial.replace(path) if replace else _place_if_absent(partial, path)
        if not placed:
            raise FileExistsError(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_stream(source: BinaryIO, target: BinaryIO, on_bytes: OnBytes) -> None:
    done = 0
    while block := source.read(BLOCK_BYTES):
        done += target.write(block)
        on_bytes(done)


def file_sha256(path: Path) -> str:
    with explained(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_with_folder(path: Path, mode: Literal["xb", "a+b"], attempts: int = 5) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open(mode)
    except (FileNotFoundError, FileExistsError):
        # Another process may have removed the folder, on finding it empty.
        if attempts == 1:
            raise
        return open_with_folder(path, mode, attempts - 1)


def _place_if_absent(partial: Path, path: Path) -> bool:
    try:
        path.hardlink_to(partial)
    except FileExistsError:
        return False
    except OSError:
        # FAT and some network mounts have no hard links; there, two creators can both win.
        if path.exists():
            return False
        partial.replace(path)
    return True

"""Verifying a version's files against the hashes in its manifest."""

from collections.abc import Iterator, Mapping
from functools import partial

from onnxmill.progress import Progress, silent
from onnxmill.store.manifest import FileDigest
from onnxmill.store.storage import (
    DamagedObjectError,
    Entry,
    MissingObjectError,
    OnBytes,
    Storage,
    until_undamaged,
)

REPAIR = "`onnxmill export --force` publishes it again."


def with_progress(
    files: Mapping[str, FileDigest | Entry], activity: str, progress: Progress
) -> Iterator[tuple[str, OnBytes]]:
    """Each file's key, with a callback that reports its bytes as part of the whole."""
    total = sum(file.size for file in files.values())

    def report(before: int, done: int) -> None:
        progress(activity, before + done, total)

    before = 0
    for key, file in files.items():
        yield key, partial(report, before)
        before += file.size


def fault_of(storage: Storage, key: str, expected: FileDigest) -> str | None:
    """What is wrong with the object, if anything."""
    try:
        found = until_undamaged(lambda: FileDigest.of(storage, key))
    except MissingObjectError:
        return "is missing"
    except DamagedObjectError:
        return "has the wrong SHA-256"
    if found.size != expected.size:
        return f"has {found.size:,} bytes, not {expected.size:,}"
    return None if found == expected else "has the wrong SHA-256"


def verify(
    storage: Storage, files: Mapping[str, FileDigest], progress: Progress = silent
) -> list[str]:
    """Hash every file again. Returns one line for each that is not as recorded."""
    faults = []
    for key, on_bytes in with_progress(files, "Verifying", progress):
        if fault := fault_of(storage, key, files[key]):
            faults.append(f"{key} {fault}")
        on_bytes(files[key].size)
    return faults


def read_checked(storage: Storage, key: str, expected: FileDigest) -> bytes:
    try:
        data = storage.read(key)
    except MissingObjectError:
        raise DamagedObjectError(f"{storage.uri(key)} is missing. {REPAIR}") from None
    if FileDigest.of_bytes(data) != expected:
        raise DamagedObjectError(f"{storage.uri(key)} has the wrong SHA-256. {REPAIR}")
    return data

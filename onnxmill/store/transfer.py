"""Fetching and verifying a version's files against the hashes in its manifest."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

from onnxmill.artifact import SPEC
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import MANIFEST, FileRecord, Manifest
from onnxmill.store.storage import (
    DamagedObjectError,
    MissingObjectError,
    OnBytes,
    Storage,
    until_undamaged,
)

REPAIR = "`onnxmill export --force` publishes it again."
# Holds the manifest while a pull is under way. A folder that has it is not a model yet.
PULLING = ".pulling.json"


class HasSize(Protocol):
    @property
    def size(self) -> int: ...


def with_progress(
    files: Mapping[str, HasSize], activity: str, progress: Progress
) -> Iterator[tuple[str, OnBytes]]:
    """Each file's key, with a callback that reports its bytes as part of the whole."""
    total = sum(file.size for file in files.values())

    def report(before: int, done: int) -> None:
        progress(activity, before + done, total)

    before = 0
    for key, file in files.items():
        yield key, partial(report, before)
        before += file.size


def fault_of(storage: Storage, key: str, expected: FileRecord) -> str | None:
    """What is wrong with the object, if anything."""
    try:
        found = until_undamaged(lambda: FileRecord.of(storage, key))
    except MissingObjectError:
        return "is missing"
    except DamagedObjectError:
        return "has the wrong SHA-256"
    if found.size != expected.size:
        return f"has {found.size:,} bytes, not {expected.size:,}"
    return None if found == expected else "has the wrong SHA-256"


def verify(
    storage: Storage, files: Mapping[str, FileRecord], progress: Progress = silent
) -> list[str]:
    """Hash every file again. Returns one line for each that is not as recorded."""
    faults = []
    for key, on_bytes in with_progress(files, "Verifying", progress):
        if fault := fault_of(storage, key, files[key]):
            faults.append(f"{key} {fault}")
        on_bytes(files[key].size)
    return faults


def read_checked(storage: Storage, key: str, expected: FileRecord) -> bytes:
    try:
        data = storage.read(key)
    except MissingObjectError:
        raise DamagedObjectError(f"{storage.uri(key)} is missing. {REPAIR}") from None
    if FileRecord.of_bytes(data) != expected:
        raise DamagedObjectError(f"{storage.uri(key)} has the wrong SHA-256. {REPAIR}")
    return data


def pull(source: Storage, manifest: Manifest, folder: Path, progress: Progress = silent) -> None:
    """Make `folder` a checked copy of the version in `source`, with real files.

    Files that are already right are kept, so a pull that was cut short goes on, and a damaged
    copy is mended.
    """
    target = FolderStorage(folder)
    _claim(target, manifest)
    objects = manifest.objects
    for key, on_bytes in with_progress(objects, f"Pulling {manifest.name}", progress):
        if fault_of(target, key, objects[key]) is None:
            continue
        try:
            source.download(key, folder / key, on_bytes)
        except MissingObjectError:
            raise DamagedObjectError(f"{source.uri(key)} is missing. {REPAIR}") from None
        except DamagedObjectError as error:
            raise DamagedObjectError(f"{error} {REPAIR}") from None
        if fault := fault_of(target, key, objects[key]):
            target.delete(key)
            raise DamagedObjectError(f"{source.uri(key)} {fault}. {REPAIR}")
    manifest.write(target, MANIFEST)
    target.delete(PULLING)


def _claim(target: FolderStorage, manifest: Manifest) -> None:
    """Mark the folder as unfinished, and remove what an earlier pull of another version left."""
    earlier = [m for key in (MANIFEST, PULLING) if (m := _ours(target, key))]
    visible = (entry for entry in target.list() if not entry.key.startswith("."))
    was_pulled = earlier or (target.stat(MANIFEST) and target.stat(SPEC))
    if not was_pulled and any(visible):
        raise BadInputError(
            f"{target.root} holds files that were not pulled. Name a new or empty folder."
        )
    if earlier:
        earlier[-1].write(target, PULLING)
    target.delete(MANIFEST)
    for key in {key for old in earlier for key in old.objects} - set(manifest.objects):
        target.delete(key)
    for upload in list(target.unfinished_uploads()):
        target.abort(upload)
    manifest.write(target, PULLING)


def _ours(target: Storage, key: str) -> Manifest | None:
    try:
        return Manifest.read(target, key)
    except DamagedObjectError:
        return None

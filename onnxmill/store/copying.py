"""`models copy`: a version goes from one store to another, in the order in which it is published.

The source is only read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.store.documents import now
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import Files, Manifest
from onnxmill.store.registry import Registry
from onnxmill.store.storage import DamagedObjectError, Storage
from onnxmill.store.transfer import fetch_checked
from onnxmill.store.verifying import REPAIR, fault_of, verify, with_progress
from onnxmill.store.work import work_folder

_REPLACE = "Nothing was changed. --force replaces it with the source's."


@dataclass(frozen=True)
class Copy:
    # As the destination holds it.
    manifest: Manifest
    # False if the version was there already, and stays as it was.
    copied: bool
    bytes_sent: int
    # What the tag named before.
    previous: str | None


def copy_version(
    source: Registry,
    manifest: Manifest,
    target: Registry,
    tag: str | None,
    *,
    force: bool = False,
    progress: Progress = silent,
) -> Copy:
    """With `force`, the source's manifest and files replace any that the destination has."""
    if _location(source.storage) == _location(target.storage):
        raise BadInputError(
            f"{target.storage.uri()} is the store that {manifest.ref} would be copied from. "
            "Name the source with --store, or move a tag with `onnxmill models tag`."
        )
    # The pin comes before the first look, or `prune` could take a file that we count on.
    with target.pins.writing(manifest.name, manifest.version):
        held = None if force else _held_intact(target, manifest, progress)
        sent = 0
        if held is None:
            sent = _send(source.folder(manifest), target.folder(manifest), manifest, progress)
            # `prune` counts a version's age from this time, and here it is new.
            target.seal(manifest := manifest.model_copy(update={"published": now()}))
        manifest = held or manifest
        previous = target.tags_of(manifest.name).version(tag) if tag else None
        if tag and previous != manifest.version:
            target.set_tag(manifest, tag, copied_from=source.storage.uri())
    return Copy(manifest, held is None, sent, previous)


def _location(storage: Storage) -> Path | str:
    return storage.root.resolve() if isinstance(storage, FolderStorage) else storage.uri()


def _held_intact(target: Registry, wanted: Manifest, progress: Progress) -> Manifest | None:
    """The destination's own manifest of this version. Anything else in its place is refused."""
    try:
        held = target.manifest(wanted.name, wanted.version)
    except DamagedObjectError:
        raise DamagedObjectError(
            f"{target.uri(wanted)} has a manifest that is damaged, or another version's. {_REPLACE}"
        ) from None
    if held and (faults := verify(target.folder(held), held.objects | wanted.files, progress)):
        raise DamagedObjectError(
            f"{target.uri(held)} is there, but not as published: {'; '.join(faults)}. {_REPLACE}"
        )
    return held


def _send(source: Storage, target: Storage, manifest: Manifest, progress: Progress) -> int:
    """Sends what an earlier attempt has not, and reads it back. Returns the bytes sent."""
    objects, lacking = manifest.objects, {}
    for key, on_bytes in with_progress(objects, "Looking at the destination", progress):
        if fault_of(target, key, objects[key]):
            lacking[key] = objects[key]
        on_bytes(objects[key].size)
    with _checked_folder(source, lacking, progress) as folder:
        for key, on_bytes in with_progress(lacking, f"Copying {manifest.name}", progress):
            target.upload(key, folder / key, on_bytes)
    if faults := verify(target, lacking, progress):
        raise DamagedObjectError(
            f"{target.uri()} does not hold what was sent: {'; '.join(faults)}. "
            "No manifest was written. Check that store's disk or server, and copy again."
        )
    return sum(file.size for file in lacking.values())


@contextmanager
def _checked_folder(source: Storage, files: Files, progress: Progress) -> Iterator[Path]:
    """All of `files` on this machine, hashed, so that a damaged source sends nothing."""
    if isinstance(source, FolderStorage):
        if faults := verify(source, files, progress):
            raise DamagedObjectError(f"{source.uri()} is damaged: {'; '.join(faults)}. {REPAIR}")
        yield source.root
        return
    with work_folder() as scratch:
        for key, on_bytes in with_progress(files, "Downloading", progress):
            fetch_checked(source, key, files[key], FolderStorage(scratch), on_bytes)
        yield scratch

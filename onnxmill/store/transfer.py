"""Copying a version into a local folder, which may hold an earlier pull and the user's files."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from onnxmill.artifact import SPEC
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.store.disk import explained
from onnxmill.store.folder import FolderStorage
from onnxmill.store.locks import locked
from onnxmill.store.manifest import MANIFEST, FileDigest, Manifest
from onnxmill.store.storage import DamagedObjectError, MissingObjectError, OnBytes, Storage, tidying
from onnxmill.store.verifying import REPAIR, fault_of, with_progress

logger = logging.getLogger(__name__)

# Holds the manifest while files are put in place. A folder that has it is not a model yet.
PULLING = ".pulling.json"
_STAGING = ".onnxmill-pull"


def pull(
    source: Storage,
    manifest: Manifest,
    folder: Path,
    progress: Progress = silent,
    *,
    keep_edits: bool = True,
) -> None:
    """Make `folder` a checked copy of the version in `source`, with real files.

    Only what is missing or differs is fetched, and nothing changes until all of it has arrived.
    With `keep_edits`, a file that is in the way and not as it was pulled is renamed, not lost.
    """
    target, objects = FolderStorage(folder), manifest.objects
    _require_empty_or_pulled(target)
    with _staging(folder) as staged:
        fetched = []
        for key, on_bytes in with_progress(objects, f"Pulling {manifest.name}", progress):
            if fault_of(target, key, objects[key]):
                fetch_checked(source, key, objects[key], staged, on_bytes)
                fetched.append(key)

        earlier = [found for key in (MANIFEST, PULLING) if (found := _readable(target, key))]
        dropped = {key for old in earlier for key in old.objects} - set(objects)
        touched = {*fetched, *dropped}
        edited = [key for key in touched if keep_edits and not _is_as_pulled(target, key, earlier)]
        if keep_edits and not _readable(target, MANIFEST):
            edited.append(MANIFEST)

        manifest.write(target, PULLING)
        for key in sorted(edited):
            _set_aside(folder / key)
        for key in dropped:
            target.delete(key)
        for key in fetched:
            with explained(folder / key):
                (folder / key).parent.mkdir(parents=True, exist_ok=True)
                (staged.root / key).replace(folder / key)
        manifest.write(target, MANIFEST)
        target.delete(PULLING)
        with tidying(f"{folder} may still hold the half-written files of a killed pull."):
            _drop_partial_files(target, {*objects, *dropped})


def _require_empty_or_pulled(target: FolderStorage) -> None:
    was_pulled = any(_readable(target, key) for key in (MANIFEST, PULLING))
    lost_its_manifest = target.stat(MANIFEST) and target.stat(SPEC)
    visible = (entry for entry in target.list() if not entry.key.startswith("."))
    if not (was_pulled or lost_its_manifest) and any(visible):
        raise BadInputError(
            f"{target.root} holds files that were not pulled. Name a new or empty folder."
        )


@contextmanager
def _staging(folder: Path) -> Iterator[FolderStorage]:
    """A place on the folder's own disk, for one pull at a time. Only a killed pull leaves it."""
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    staging = folder / _STAGING
    with locked(staging / "lock"):
        try:
            yield FolderStorage(staging / "files")
        finally:
            shutil.rmtree(staging / "files", ignore_errors=True)
            with suppress(OSError):  # Only empty folders go.
                (staging / "lock").unlink()
                for path in (staging, *new_folders):
                    path.rmdir()


def fetch_checked(
    source: Storage, key: str, expected: FileDigest, staged: FolderStorage, on_bytes: OnBytes
) -> None:
    if fault_of(staged, key, expected) is None:
        return
    for upload in list(staged.unfinished_uploads()):
        staged.abort(upload)
    try:
        source.download(key, staged.root / key, on_bytes)
    except MissingObjectError:
        raise DamagedObjectError(f"{source.uri(key)} is missing. {REPAIR}") from None
    except DamagedObjectError as error:
        raise DamagedObjectError(f"{error} {REPAIR}") from None
    if fault := fault_of(staged, key, expected):
        raise DamagedObjectError(f"{source.uri(key)} {fault}. {REPAIR}")


def _is_as_pulled(target: FolderStorage, key: str, earlier: list[Manifest]) -> bool:
    digests = {old.objects[key] for old in earlier if key in old.objects}
    unchanged = (fault_of(target, key, digest) is None for digest in digests)
    return not (target.root / key).is_symlink() and any(unchanged)


def _set_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
        kept = next(name for name in names if not os.path.lexists(name))
        with explained(path):
            path.rename(kept)
        logger.warning("%s was edited, damaged or not pulled. It is kept as %s.", path, kept.name)


def _drop_partial_files(target: FolderStorage, keys: set[str]) -> None:
    """In the user's own sub-folders, such a file may be another run's."""
    folders = {Path(key).parent for key in keys}
    for upload in list(target.unfinished_uploads()):
        if Path(upload.key).parent in folders:
            target.abort(upload)


def _readable(target: Storage, key: str) -> Manifest | None:
    try:
        return Manifest.read(target, key)
    except DamagedObjectError:
        return None

"""A model in a folder or under an S3 prefix, where files can be overwritten at any time."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.progress import Progress, silent
from onnxmill.source.files import (
    ADAPTER_CONFIG,
    CONFIG,
    is_index,
    metadata_files,
    shards_in,
    weight_entry,
)
from onnxmill.source.memo import Memo, recall, remember
from onnxmill.store import Entry, MissingObjectError, ObjectChangedError, Storage
from onnxmill.store.disk import explained
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import FileDigest, fingerprint
from onnxmill.store.verifying import with_progress
from onnxmill.system.resources import require_disk

_REVISION_LENGTH = 40


class SourceChangedError(OnnxmillError):
    """The source's files changed during the export."""


@dataclass(frozen=True)
class StoredSource:
    storage: Storage
    revision: str
    metadata: dict[str, Entry]
    weights: dict[str, Entry]

    @classmethod
    def resolve(cls, storage: Storage, revision: str | None) -> Self:
        """`revision`, if given, is the hash that the files must still have."""
        metadata, weights = _needed_files(storage)
        source = cls(storage, _revision_of(storage, metadata | weights), metadata, weights)
        if revision and not source.revision.startswith(revision):
            raise BadInputError(
                f"{source.origin} is at revision {source.revision}, not {revision}. A folder or "
                "prefix has only its present files: name that revision, or none."
            )
        return source

    @property
    def origin(self) -> str:
        return self.storage.uri()

    @property
    def names(self) -> Collection[str]:
        return self.metadata.keys() | self.weights.keys()

    def read(self, name: str) -> bytes:
        return self.storage.read(name)

    def fetch_metadata(self, dest: Path) -> None:
        self._download(self.metadata, dest, silent)

    def fetch_weights(self, dest: Path, progress: Progress = silent) -> None:
        if not isinstance(self.storage, FolderStorage):
            size = sum(entry.size for entry in self.weights.values())
            check_room(size, dest, "name another --work-dir")
            self._download(self.weights, dest, progress)
            return
        for name in self.weights:
            link(self.storage.root / name, dest / name)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        before = _stamps(self.metadata | self.weights)
        try:
            metadata, weights = _needed_files(self.storage)
        except BadInputError as error:
            raise self._changed(str(error)) from None
        after = _stamps(metadata | weights)
        if changed := sorted(
            name for name in before | after if before.get(name) != after.get(name)
        ):
            raise self._changed(f"Changed: {', '.join(changed)}.")

    def _download(self, files: dict[str, Entry], dest: Path, progress: Progress) -> None:
        try:
            for name, on_bytes in with_progress(files, "Downloading", progress):
                self.storage.download(name, dest / name, on_bytes)
        except (MissingObjectError, ObjectChangedError) as error:
            raise self._changed(str(error)) from None
        self.check_unchanged()

    def _changed(self, detail: str) -> SourceChangedError:
        return SourceChangedError(
            f"{self.origin} changed during the export, so nothing was published. Run again once "
            f"it is no longer being written. {detail}"
        )


def link(target: Path, path: Path) -> None:
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def _needed_files(storage: Storage) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """The metadata and the weights. Sub-folders, such as `checkpoint-500`, are never listed."""
    origin = storage.uri()
    found = {entry.key: entry for entry in storage.list(recursive=False)}
    if not found.keys() & {CONFIG, ADAPTER_CONFIG}:
        _suggest_subfolder(storage)
    metadata = metadata_files(found, origin)
    entry = weight_entry(found, origin)
    shards = shards_in(storage.read(entry), found, origin) if is_index(entry) else []
    return {name: found[name] for name in metadata}, {n: found[n] for n in (entry, *shards)}


def _suggest_subfolder(storage: Storage) -> None:
    # Sorted by length first, so that checkpoint-1000 comes after checkpoint-500.
    for folder in sorted(storage.folders(), key=lambda name: (len(name), name), reverse=True)[:20]:
        for name in (CONFIG, ADAPTER_CONFIG):
            if folder and storage.stat(f"{folder}/{name}"):
                raise BadInputError(
                    f"{storage.uri()} has no {name}, but {storage.uri(folder)} has one. "
                    "Name the folder of the model that you want."
                )


def _stamps(files: dict[str, Entry]) -> dict[str, str | None]:
    return {name: f"{entry.size}:{entry.stamp}" for name, entry in files.items()}


def _revision_of(storage: Storage, files: dict[str, Entry]) -> str:
    stamps = _stamps(files)
    # An ETag follows from the bytes and is the same for every machine, so the listing is enough.
    if not isinstance(storage, FolderStorage):
        return fingerprint(files=stamps)[:_REVISION_LENGTH]
    # A local stamp also changes on a copy or a touch; it only tells when to hash again.
    memo = recall(storage.uri())
    if memo is None or memo.files != stamps:
        hashes = {name: FileDigest.of(storage, name).sha256 for name in files}
        memo = Memo(revision=fingerprint(files=hashes)[:_REVISION_LENGTH], files=stamps)
        remember(storage.uri(), memo)
    return memo.revision


def check_room(size: int, dest: Path, way_out: str) -> None:
    with explained(dest):
        dest.mkdir(parents=True, exist_ok=True)
        require_disk("The weights need", size, dest, way_out)

"""A job's input: the files that it names, and the hash of what they hold."""

import hashlib
import io
import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, BinaryIO

from onnxmill.errors import BadInputError, PassingFaultError
from onnxmill.prompts.datasets.saved import has_dataset_dict, without_saved_extras
from onnxmill.prompts.datasets.splits import choose_split, splits_by_name
from onnxmill.prompts.folders import files_matching, split_pattern, visible_files
from onnxmill.prompts.readers.columns import quoted
from onnxmill.prompts.readers.detect import has_known_suffix
from onnxmill.store import Storage, open_storage, split_uri

if TYPE_CHECKING:
    from onnxmill.prompts.datasets.hub import HubDataset

logger = logging.getLogger(__name__)


class BadFileError(BadInputError):
    """A prompt file that cannot be read until somebody changes it."""


@dataclass(frozen=True)
class InputFile:
    storage: Storage
    name: str  # its key, which is its path within the input
    sha256: str | None = None
    # Whether a `ClassLabel` comes as its name, as it does for all but jobs of formats 1 to 3.
    names_classes: bool = True

    @property
    def uri(self) -> str:
        return self.storage.uri(self.name)

    @property
    def size(self) -> int:
        entry = self.storage.stat(self.name)
        return entry.size if entry else 0

    def hashed(self) -> "InputFile":
        with self._stream() as stream:
            return replace(self, sha256=_Hashing(stream).finish())

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        """The bytes. Leaving the block checks them against `sha256`, if that is known."""
        with self._stream() as stream:
            hashing = _Hashing(stream)
            try:
                yield hashing
            except BadInputError as error:
                self._check(hashing)
                raise BadFileError(f"Cannot read {self.uri}. {error}") from None
            self._check(hashing)

    def _stream(self) -> BinaryIO:
        return self.storage.open(self.name)

    def _check(self, hashing: "_Hashing") -> None:
        if self.sha256 is not None and hashing.finish() != self.sha256:
            raise PassingFaultError(f"{self.uri} changed while it was read.")


@dataclass(frozen=True)
class _HubFile(InputFile):
    """It is downloaded only once it is read, so `--limit` spares a data set's later shards."""

    dataset: "HubDataset" = field(kw_only=True)

    @property
    def uri(self) -> str:
        repo = self.dataset.repo
        return f"hf://datasets/{repo.origin}@{repo.revision}/{self.name}"

    @property
    def size(self) -> int:
        return self.dataset.repo.sizes.get(self.name, 0)

    def hashed(self) -> InputFile:
        listed = self.dataset.repo.files[self.name]
        return replace(self, sha256=listed) if listed else super().hashed()

    def _stream(self) -> BinaryIO:
        return self.dataset.repo.fetch(self.name).open("rb")


def is_on_hub(uri: str) -> bool:
    return uri.lower().startswith("hf://")


def list_input(uri: str, split: str | None = None) -> list[InputFile]:
    """`uri` is a file, a folder, a pattern or a data set on the Hub."""
    if is_on_hub(uri):
        return _list_hub(uri, split)
    storage, key = split_uri(uri)
    if key and storage.stat(key):
        if split is not None:
            raise BadInputError(f"{uri} is one file, which has no splits. Leave out --split.")
        return [InputFile(storage, key)]
    storage, pattern = split_pattern(uri)
    found = files_matching(storage, pattern) if pattern else _list_folder(storage)
    names = without_saved_extras(found, storage.read, split, uri)
    known = list(filter(has_known_suffix, names))
    others = [name for name in names if not has_known_suffix(name)]
    if not known:
        only = f" It {'matches' if pattern else 'holds'} only {quoted(others)}." if others else ""
        raise BadInputError(f"There is no prompt file at {uri}.{only} Check the path.")
    if others:
        logger.warning("Skipped, as their suffixes are not a prompt file's: %s.", quoted(others))
    if split is not None and not has_dataset_dict(found):
        splits = splits_by_name(known)
        known = splits[choose_split(splits, split, uri)]
    return [InputFile(storage, name) for name in known]


def full_uri(uri: str, files: list[InputFile]) -> str:
    """Names the same input from any folder, and on the Hub at any later time."""
    return (
        files[0].dataset.pinned_uri if isinstance(files[0], _HubFile) else open_storage(uri).uri()
    )


def _list_folder(storage: Storage) -> list[str]:
    entries, links = visible_files(storage)
    if links:
        logger.warning(
            "Skipped, as these links are broken, lead back up, or lead to a folder that is read "
            "already: %s.",
            quoted(links),
        )
    return [entry.key for entry in entries]


def _list_hub(uri: str, split: str | None) -> list[InputFile]:
    from onnxmill.prompts.datasets.hub import find_dataset  # The Hub's client is slow to import.

    dataset = find_dataset(uri, split)
    snapshot = open_storage(dataset.repo.snapshot)
    return [_HubFile(snapshot, name, dataset=dataset) for name in dataset.names]


def hash_input(files: list[InputFile]) -> tuple[list[InputFile], str]:
    """The files with their hashes, and one hash of them all. Names count, since ids hold them."""
    pool = ThreadPoolExecutor(8)
    try:
        files = list(pool.map(lambda file: file.hashed(), files))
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

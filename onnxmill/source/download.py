"""A model's source, pinned to one revision: a Hub id, a folder or an S3 prefix."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.source.stored import StoredSource
from onnxmill.store import open_storage


class Source(Protocol):
    @property
    def origin(self) -> str:
        """The Hub id, absolute path or URI."""

    @property
    def revision(self) -> str:
        """A Hub commit, or a hash of the files that an export needs."""

    @property
    def names(self) -> Collection[str]:
        """Its files, or at least those that an export needs."""

    def read(self, name: str) -> bytes:
        """One small file."""

    def fetch_metadata(self, dest: Path) -> None:
        """Copy the config, the tokenizer and any remote code into `dest`."""

    def fetch_weights(self, dest: Path, progress: Progress = silent) -> None:
        """Put the weights in `dest`, as symlinks where they are on this machine already."""

    def check_unchanged(self) -> None:
        """Raise if the files are no longer those of `revision`."""


def resolve_source(source: str, revision: str | None = None) -> Source:
    """Find out what `source` holds now. No weights are fetched."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - never raises
    if "://" in source or (source and path.is_dir()):
        return StoredSource.resolve(open_storage(source), revision)
    if path.is_file():
        raise BadInputError(f"{source} is a file. Name the folder that holds the model.")
    if source.startswith(("/", ".", "~")) or source.endswith("/") or source.count("/") > 1:
        raise BadInputError(f"There is no folder {path.absolute()}.")
    # The Hub's client is slow to import.
    from onnxmill.source.hub import HubSource

    return HubSource.resolve(source, revision)

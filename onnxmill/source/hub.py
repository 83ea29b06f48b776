"""A model on the Hugging Face Hub: which of its files an export needs."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

from huggingface_hub import constants

from onnxmill.progress import Progress, silent
from onnxmill.source.files import (
    is_index,
    metadata_files,
    shards_in,
    weight_entry,
)
from onnxmill.source.hub_leftovers import remove_leftovers
from onnxmill.source.hub_repo import HubRepo
from onnxmill.source.stored import check_room, link
from onnxmill.store.folder import FolderStorage


class HubSource(HubRepo):
    @classmethod
    def resolve(cls, repo: str, revision: str | None) -> Self:
        source = cls.at(repo, revision or "main", "model")
        metadata_files(source.files, repo)
        weight_entry(source.files, repo)
        return source

    @property
    def names(self) -> Collection[str]:
        return self.files.keys()

    def fetch_metadata(self, dest: Path) -> None:
        for name in metadata_files(self.files, self.origin):
            FolderStorage(dest).upload(name, self.fetch(name))

    def fetch_weights(self, dest: Path, progress: Progress = silent) -> None:
        remove_leftovers()
        names = [weight_entry(self.files, self.origin)]
        if is_index(names[0]):
            names += shards_in(self.read(names[0]), self.files, self.origin)
        if wanted := sum(self.sizes.get(name, 0) for name in names if not self.is_cached(name)):
            check_room(wanted, Path(constants.HF_HUB_CACHE), "point HF_HUB_CACHE at another disk")
        for name in names:
            link(self.fetch(name, progress), dest / name)

    def check_unchanged(self) -> None:
        """A commit cannot change."""

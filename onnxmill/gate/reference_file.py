"""PyTorch's results for one source as a file in the cache, and the bound on all such files.

It is a zip archive, so every read is checked against a CRC. It gets its name when it is whole, and
a reader keeps it open, so no process needs a lock.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self
from zipfile import ZipFile

from pydantic import ConfigDict

from onnxmill.artifact import Precision
from onnxmill.gate.passes import Pass, Tie
from onnxmill.store.cache import cache_size
from onnxmill.store.storage import DamagedObjectError
from onnxmill.store.work import work_folder
from onnxmill.system.versioned import Frozen, Versioned

SUFFIX = ".zip"
_INDEX = "reference.json"
_SHARE_OF_CACHE = 0.25


class KeptPass(Frozen):
    """The Nth has its float32 logits in `N.f32`, and any residual stream in `N.stream`."""

    tokens: list[int]
    positions: list[int]
    stream_tokens: int
    ties: list[Tie]

    def serves(self, one: Pass) -> bool:
        wanted = (one.tokens, one.positions, one.stream_tokens)
        return (self.tokens, self.positions, self.stream_tokens) == wanted


class ReferenceIndex(Versioned):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # A peak may be infinite.

    # For each prompt and probe, the tokens that an artifact of that precision fed back.
    answers: list[list[int]]
    answered_at: Precision
    passes: list[KeptPass]
    description: str
    peak_activation: tuple[float, str] | None

    @classmethod
    def read(cls, archive: ZipFile) -> Self:
        damaged = DamagedObjectError(f"Its {_INDEX} cannot be read.")
        return cls.decode(archive.read(_INDEX), archive.filename, damaged=damaged)


def extract(archive: ZipFile, number: int, one: Pass) -> None:
    """Give the pass the files of the archive's pass of that number."""
    for name, file in _members(number, one).items():
        with archive.open(name) as stored, file.open("wb") as copy:
            shutil.copyfileobj(stored, copy)


def write(path: Path, index: ReferenceIndex, passes: Sequence[Pass], spare_disk: int) -> None:
    """Does nothing if the file would pass the bound, or leave less disk than `spare_disk`."""
    members = {
        name: file for at, one in enumerate(passes) for name, file in _members(at, one).items()
    }
    for file in members.values():
        file.touch()  # A model that PyTorch holds whole gives no streams.
    size = sum(file.stat().st_size for file in members.values()) + len(encoded := index.encode())
    if (room := int(_SHARE_OF_CACHE * cache_size()) - size) < 0:
        return
    with work_folder(path.parent) as folder:
        if size + spare_disk > shutil.disk_usage(folder).free:
            return
        (unfinished := folder / path.name).touch(0o600)  # It may hold a user's own prompts.
        with ZipFile(unfinished, "w") as archive:
            archive.writestr(_INDEX, encoded)
            for name, file in members.items():
                archive.write(file, name)
        unfinished.replace(path)
    # Afterwards, so that the last of several writers sees all of their files.
    _evict(path, room)


def _members(number: int, one: Pass) -> dict[str, Path]:
    files = [one.file, one.stream_file] if one.stream_tokens else [one.file]
    return {f"{number}{file.suffix}": file for file in files}


def _evict(newcomer: Path, room: int) -> None:
    """Of the other files, those that were used last stay, as far as `room` bytes go."""
    others = []
    for file in newcomer.parent.glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError):  # Another process is evicting too.
            others.append((file, file.stat()))
    for file, status in sorted(others, key=lambda other: -other[1].st_mtime_ns):
        if file != newcomer and (room := room - status.st_size) < 0:
            with suppress(FileNotFoundError, PermissionError):  # Some belong to other users.
                file.unlink()

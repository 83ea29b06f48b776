"""Folders that `save_to_disk` wrote: a Dataset, or a DatasetDict with one for each split."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from onnxmill.errors import BadInputError
from onnxmill.prompts.datasets.splits import choose_split

_DICT = "dataset_dict.json"
_STATE = "state.json"
_INFO = "dataset_info.json"
_CACHE = re.compile(r"cache-[0-9a-f]{16}\w*\.arrow")


def has_dataset_dict(names: Collection[str]) -> bool:
    return bool(_folders_with(_DICT, names))


def bookkeeping(names: Collection[str]) -> set[str]:
    """The files that hold no rows, or only what `map` has cached, as far as names can tell."""
    datasets = _dataset_folders(names)
    # The library's own cache has no state.json, and a pattern such as `*.arrow` hides it.
    with_shards = {PurePosixPath(name).parent for name in names if name.endswith(".arrow")}
    return {
        name
        for name in names
        if (path := PurePosixPath(name)).name == _DICT
        or (path.parent in datasets and path.name.startswith((_STATE, _INFO, "cache-")))
        or (path.parent in with_shards and (path.name == _INFO or _CACHE.fullmatch(path.name)))
    }


def without_saved_extras(
    names: list[str], read: Callable[[str], bytes], split: str | None, uri: str
) -> list[str]:
    """The names, but of each saved data set among them only the shards of the chosen split."""

    def listed(name: PurePosixPath, key: str, item: str | None = None) -> list[str]:
        try:
            entries = json.loads(read(str(name)))[key]
            return [str(entry[item] if item else entry) for entry in entries]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise BadInputError(f"{name} in {uri} is damaged. Save the data set again.") from None

    datasets, dicts = _dataset_folders(names), _folders_with(_DICT, names)
    chosen = {folder for folder in datasets if folder.parent not in dicts}
    for folder in sorted(dicts):
        chosen.add(folder / choose_split(listed(folder / _DICT, "splits"), split, uri))
    # The folder may also hold caches, and the shards of an earlier save.
    shards = {
        str(folder / shard)
        for folder in chosen & datasets
        for shard in listed(folder / _STATE, "_data_files", "filename")
    }
    lost = (shards - set(names)) | {str(folder / _STATE) for folder in chosen - datasets}
    if lost:
        raise BadInputError(f"The data set in {uri} lacks {min(lost)}. Copy or save it again.")
    saved, no_rows = datasets | dicts, bookkeeping(names)
    return [
        name
        for name in names
        if name in shards or (name not in no_rows and saved.isdisjoint(PurePosixPath(name).parents))
    ]


def _dataset_folders(names: Collection[str]) -> set[PurePosixPath]:
    return _folders_with(_STATE, names) & _folders_with(_INFO, names)


def _folders_with(file: str, names: Collection[str]) -> set[PurePosixPath]:
    return {PurePosixPath(name).parent for name in names if f"/{name}".endswith(f"/{file}")}

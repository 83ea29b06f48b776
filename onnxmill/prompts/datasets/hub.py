"""`hf://datasets/OWNER/NAME[@REVISION][/PATH]`: the files of one split of one subset."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import yaml

from onnxmill.errors import BadInputError
from onnxmill.prompts.datasets.saved import has_dataset_dict, without_saved_extras
from onnxmill.prompts.datasets.splits import Splits, choose_split, splits_by_name
from onnxmill.prompts.folders import is_hidden, is_pattern, matching
from onnxmill.prompts.readers.columns import quoted
from onnxmill.prompts.readers.detect import SUFFIXES, has_known_suffix, suffix_of
from onnxmill.source.hub_repo import HubRepo

_URI = re.compile(
    r"(?i:hf)://datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*?))?/?"
)
# The Hub keeps a copy of most data sets here, with a folder for each subset.
_CONVERTED = "refs/convert/parquet"
_CONVERTED_FILE = re.compile(r"[^/]+/[^/]+/\d{4}\.parquet")
_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "requirements.txt")


@dataclass(frozen=True)
class HubDataset:
    repo: HubRepo
    names: list[str]
    pinned_uri: str  # names the same files, even after a new commit


def find_dataset(uri: str, split: str | None) -> HubDataset:
    if not (parts := _URI.fullmatch(uri)):
        raise BadInputError(
            f"Cannot use {uri}. Name a data set on the Hub as "
            "hf://datasets/OWNER/NAME, with @REVISION and /PATH after it if need be."
        )
    revision = unquote(parts["revision"] or "main").replace("~parquet", _CONVERTED)
    repo, path = HubRepo.at(parts["repo"], revision, "dataset"), parts["path"] or ""
    names = _choose_files(repo, path, split, uri.rstrip("/"), revision == _CONVERTED)
    pinned = f"hf://datasets/{repo.origin}@{repo.revision}/{path}".rstrip("/")
    return HubDataset(repo, names, pinned)


def _choose_files(
    repo: HubRepo, path: str, split: str | None, uri: str, converted: bool
) -> list[str]:
    everything = sorted(name for name in repo.files if not is_hidden(name))
    # A job resumes that copy by its commit, so there only the names can tell.
    converted |= _CARD not in everything and all(
        map(_CONVERTED_FILE.fullmatch, _data_files(everything))
    )
    below = [name for name in everything if not path or f"{name}/".startswith(f"{path}/")]
    names_files = path in repo.files or (not below and is_pattern(path))
    chosen = below or matching(everything, path)
    if has_dataset_dict(chosen):
        return without_saved_extras(chosen, repo.read, split, uri)
    data = _data_files(without_saved_extras(chosen, repo.read, None, uri))
    if names_files and data and split is None:
        return data
    subsets = _folders(everything) if converted else dict(_subsets_in_card(repo, everything))
    splits = subsets.get(path) or _only_subset(subsets, set(data), uri.removesuffix(f"/{path}"))
    if not (splits or data):
        raise _no_data(repo, uri, path, chosen)
    data = _of_one_format(data)
    splits = splits or splits_by_name(data) or {"train": data}
    return splits[choose_split(splits, split, uri)]


def _data_files(names: list[str]) -> list[str]:
    return [n for n in names if has_known_suffix(n) and n.rpartition("/")[2] not in _NOT_DATA]


def _of_one_format(names: list[str]) -> list[str]:
    """As `datasets` does, since a repository may have the same rows in several, or notes."""
    counts = Counter(map(suffix_of, names))
    commonest = max(SUFFIXES, key=counts.__getitem__)
    return [name for name in names if suffix_of(name) == commonest]


def _folders(names: list[str]) -> dict[str, Splits]:
    subsets: dict[str, Splits] = {}
    for name in _data_files(names):
        if name.count("/") == 2:
            subset, split, _ = name.split("/")
            splits = subsets.setdefault(subset, {})
            splits.setdefault(split.removeprefix("partial-"), []).append(name)
    return subsets


def _subsets_in_card(repo: HubRepo, names: list[str]) -> Iterator[tuple[str, Splits]]:
    """The card's `configs`. The default one comes again under the empty name."""
    card = repo.read(_CARD).decode("utf-8-sig", "replace") if _CARD in repo.files else ""
    front, data = _FRONT_MATTER.match(card), _data_files(names)
    with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError):  # It need have none.
        for config in yaml.safe_load(front[1] if front else "")["configs"]:
            name = str(config.get("config_name", "default"))
            if splits := _splits_in(config, data):
                yield name, splits
                if config.get("default") or name == "default":
                    yield "", splits


def _splits_in(config: dict[str, Any], names: list[str]) -> Splits:
    folder = f"{config.get('data_dir') or '.'}/".removeprefix("./")

    def files(paths: str | list[str]) -> list[str]:
        patterns = [paths] if isinstance(paths, str) else paths
        found = (matching(names, folder + each.removeprefix("./")) for each in patterns)
        return sorted(set().union(*found))

    match config.get("data_files"):
        case None:
            splits = splits_by_name(files("**")) or {"train": files("**")}
        case [{"split": _}, *_] as listed:
            splits = {str(each["split"]): files(each["path"]) for each in listed}
        case paths:
            splits = {"train": files(paths)}
    return {split: found for split, found in splits.items() if found}


def _only_subset(subsets: dict[str, Splits], data: set[str], repo_uri: str) -> Splits | None:
    """What the subsets have among these files, if that leaves no choice."""
    within = {
        name: found
        for name, splits in subsets.items()
        if (found := {s: kept for s, files in splits.items() if (kept := sorted(data & {*files}))})
    }
    if len(within) > 1 and "" not in within:
        raise BadInputError(
            f"{repo_uri} has the subsets {quoted(within, 40)}. "
            f"Choose one, as in {repo_uri}/{next(iter(within))}."
        )
    return within.get("") or next(iter(within.values()), None)


def _no_data(repo: HubRepo, uri: str, path: str, found: list[str]) -> BadInputError:
    if path and not found:
        tops = sorted({name.partition("/")[0] for name in repo.files if not is_hidden(name)})
        return BadInputError(f"There is nothing at {uri}. The data set has {quoted(tops, 40)}.")
    return BadInputError(
        f"{uri} has no file that we can read, only {quoted(found)}. The Hub may have a copy in "
        f"Parquet: try hf://datasets/{repo.origin}@{_CONVERTED}."
    )

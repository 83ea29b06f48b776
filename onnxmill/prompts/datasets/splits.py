"""Which split a file belongs to by its name, as on the Hub, and which split is read."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.columns import quoted

# The names of each split's files.
Splits: TypeAlias = dict[str, list[str]]

_SHARD = re.compile(r"(?:^|/)(?!data-)(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*$")
_WORD_ENDS = re.compile(r"[-._ 0-9/]+")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def splits_by_name(names: Iterable[str]) -> Splits:
    """Files whose names tell no split are left out."""
    splits = defaultdict(list)
    for name in names:
        if split := _split_of(name):
            splits[split].append(name)
    return dict(splits)


def _split_of(name: str) -> str | None:
    words = _WORD_ENDS.split(name.lower())
    by_word = next(filter(None, map(_SPLIT_OF_WORD.get, words)), None)
    shard = _SHARD.search(name)
    return shard[1] if shard and (name.startswith("data/") or not by_word) else by_word


def choose_split(splits: Iterable[str], split: str | None, uri: str) -> str:
    names = list(splits)
    if split is None:
        if len(names) == 1:
            return names[0]
        raise BadInputError(f"{uri} has the splits {quoted(names, 40)}. Choose one with --split.")
    for spelling in (split, _SPLIT_OF_WORD.get(split.lower())):
        if spelling in names:
            return spelling
    remedy = f"Give --split one of {quoted(names, 40)}."
    raise BadInputError(
        f"{uri} has no split {quoted([split])}. "
        + (remedy if names else "It has no splits at all, so leave out --split.")
    )

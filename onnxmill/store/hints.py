"""What was probably meant by a reference that names nothing."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from onnxmill.config.names import DEFAULT_TAG, Reference

_MOST_LISTED = 8
_PUBLISH_IT = "Publish it with `onnxmill export`, or name another --store."


def hint_for_name(wanted: Reference, names: Sequence[str]) -> str:
    if near := _nearest(wanted.name, names):
        return f"Did you mean {replace(wanted, name=near)}?"
    return f"{_PUBLISH_IT} This one has {_listed(names)}." if names else _PUBLISH_IT


def hint_within_model(wanted: Reference, tags: Sequence[str], versions: Sequence[str]) -> str:
    if not versions:
        return _PUBLISH_IT
    asked = wanted.version or wanted.tag or DEFAULT_TAG
    starts = {version[: len(asked)]: version for version in versions}
    guess = ""
    # A tag whose version has gone is no suggestion for itself.
    if near := _nearest(asked, [tag for tag in tags if wanted.version or tag != asked]):
        guess = f"Did you mean {wanted.name}:{near}? "
    elif near := _nearest(asked, list(starts)):
        guess = f"Did you mean {wanted.name}@{starts[near]}? "
    return (
        f"{guess}Its tags: {_listed(tags) or 'none'}. "
        f"`onnxmill models list {wanted.name}` shows its versions."
    )


def _nearest(word: str, known: Sequence[str]) -> str | None:
    """A slip of the fingers, or else a word that was cut short."""
    close = difflib.get_close_matches(word, known, n=1)
    return next(iter([*close, *(other for other in known if word in other)]), None)


def _listed(words: Sequence[str]) -> str:
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")

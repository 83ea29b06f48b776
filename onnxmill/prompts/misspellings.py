"""Keys that look meant as request fields, and would pass in silence as the user's own data."""

from collections.abc import Collection
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import Any

from onnxmill.engine.request import RequestError, parse_request
from onnxmill.prompts.readers.columns import column_key
from onnxmill.prompts.readers.raw_row import RawRow
from onnxmill.prompts.requests import REQUEST_KEYS, TABLE_SETTINGS, row_setting

# What other libraries and services call our fields, without underscores.
_OTHER_NAMES = {
    "max_tokens": ("maxnewtokens", "maxoutputtokens", "maxgenlen", "numpredict", "npredict"),
    "n": ("numreturnsequences", "candidatecount"),
    "repetition_penalty": ("repeatpenalty",),
    "stop": ("stopsequences", "stopsequence", "stopstrings"),
    "system": ("systemprompt", "systemmessage", "systeminstruction"),
    "temperature": ("temp",),
}
_KEYS_LOOKED_AT = 256
_MOST_KEYS = 32


class Misspellings:
    """Those of one file."""

    def __init__(self) -> None:
        self._meant: dict[str, str] = {}

    def observe(self, row: RawRow) -> None:
        for name, value in islice(row.fields.items(), _KEYS_LOOKED_AT):
            if name in self._meant or len(name) > 40 or len(self._meant) == _MOST_KEYS:
                continue
            field = _field_meant(column_key(name), row.tabular)
            if field and _would_be_taken(field, row_setting(field, value, row.tabular)):
                self._meant[name] = field

    def warning(self) -> str | None:
        if not self._meant:
            return None
        pairs = ", ".join(f"{name!r} (`{field}`?)" for name, field in self._meant.items())
        return f"These keys are kept as data and set nothing: {pairs}. Rename any that should."


@lru_cache(maxsize=4096)
def _field_meant(key: str, tabular: bool) -> str | None:
    if key in REQUEST_KEYS:
        return None
    spellings = _spellings(TABLE_SETTINGS if tabular else REQUEST_KEYS)
    letters = key.replace("_", "")
    if letters in spellings:
        return spellings[letters]
    for close in get_close_matches(letters, spellings, n=1, cutoff=0.88):
        # A short name is near too many words, and `temperature_c` is a name of its own.
        if len(close) > 7 and f"_{spellings[close]}_" not in f"_{key}_":
            return spellings[close]
    return None


@lru_cache
def _spellings(fields: Collection[str]) -> dict[str, str]:
    return {
        spelling: field
        for field in sorted(fields)
        for spelling in (field.replace("_", ""), *_OTHER_NAMES.get(field, ()))
    }


def _would_be_taken(field: str, value: Any) -> bool:
    """A `temp` of 25 is the weather."""
    if field == "system" or value is None:
        return isinstance(value, str) and bool(value.strip())
    try:
        parse_request({"prompt": "?", field: value}, simple=True)
    except RequestError:
        return False
    return True

"""What every reader yields, and the limits that they all keep."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

MAX_RECORD_CHARACTERS = 16 * 2**20
MAX_NESTING = 64


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a file, before it is understood as a request."""

    place: str  # such as "line 12"
    fields: dict[str, Any] = field(default_factory=dict)
    # An error code and a message, if the row could not be read.
    fault: tuple[str, str] | None = None
    # From a table, where a setting is typed as text and an empty cell means "not set".
    tabular: bool = False


def too_long(place: str) -> Record:
    message = f"The row has over {MAX_RECORD_CHARACTERS:,} characters. Shorten or split it."
    return Record(place, fault=("row_too_long", message))


def column_key(name: str) -> str:
    """The spelling under which `Max Tokens`, `max-tokens` and `max_tokens` are one column."""
    return re.sub(r"[\s_-]+", "_", name.replace("\u200b", "").strip().casefold())


def quoted(names: Iterable[str], most: int = 12) -> str:
    """Names from a file, cut to fit in a message."""
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "")

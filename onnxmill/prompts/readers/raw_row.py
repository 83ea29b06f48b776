"""What every reader yields, and the limits that they all keep."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnxmill.errors import BadInputError

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
MAX_EXPANSION = 500
EXPANSION_ALLOWANCE = 32 * 2**20  # bytes that may expand at any ratio
MAX_BLANK_ROWS = 1_100_000  # Excel may save all 1,048,576 rows of a sheet

BAD_BYTES = (
    "invalid_encoding",
    "The row is not valid Unicode. Save the file as UTF-8, or name its encoding with --encoding.",
)
_SURROGATE = re.compile("[\ud800-\udfff]")

# Takes a warning about the file that is being read.
Note: TypeAlias = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class RawRow:
    """One row of a file, before it is understood as a request."""

    place: str  # such as "line 12"
    fields: dict[str, Any] = field(default_factory=dict)
    # An error code and a message, if the row could not be read.
    fault: tuple[str, str] | None = None
    # From a table, where a setting is typed as text and an empty cell means "not set".
    tabular: bool = False


def too_long(place: str, remedy: str = "Shorten or split it.") -> RawRow:
    message = f"The row has over {MAX_ROW_CHARACTERS:,} characters. {remedy}"
    return RawRow(place, fault=("row_too_long", message))


def has_bad_bytes(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def check_expansion(size: int, packed_size: int, remedy: str) -> None:
    if size > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * packed_size):
        raise BadInputError(f"It expands to over {MAX_EXPANSION} times its size. {remedy}")


def check_blank_rows(blank: int, total: int) -> None:
    if blank > MAX_BLANK_ROWS and blank > 0.99 * total:
        raise BadInputError(f"It has over {MAX_BLANK_ROWS:,} blank rows. Remove them.")

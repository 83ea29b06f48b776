"""What every reader yields, and the limits that they all keep."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from onnxmill.errors import BadInputError

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
MAX_EXPANSION = 500
EXPANSION_ALLOWANCE = 32 * 2**20  # bytes that may expand at any ratio
MAX_BLANK_ROWS = 1_100_000  # Excel may save all 1,048,576 rows of a sheet
EXCEL_DIGITS = 15  # It shows no more of a number, whatever it stores.

BAD_BYTES = (
    "invalid_encoding",
    "The row is not valid Unicode. Save the file as UTF-8, or name its encoding with --encoding.",
)
_SURROGATE = re.compile("[\ud800-\udfff]")

# Takes a warning about the file that is being read.
Note: TypeAlias = Callable[[str], None]


# A row's fields have only the types of JSON. These mark the text that stands for another type.
class DateText(str):
    """As in 2026-03-01."""


class DateTimeText(str):
    """As in 2026-03-01 09:30:00, with no time zone."""


class ArrowRow(NamedTuple):
    """Where a row of a Parquet or Arrow file lies with all its types."""

    batch: Any
    at: int
    schema: Any  # the file's, which a batch's may differ from in how it packs repeated text


# A workbook's cell as it is stored: a number, and the format that makes it a date or a price.
FormattedNumber: TypeAlias = tuple[float, str]


@dataclass(frozen=True, slots=True)
class RawRow:
    """One row of a file, before it is understood as a request."""

    place: str  # such as "line 12"
    fields: dict[str, Any] = field(default_factory=dict)
    # An error code and a message, if the row could not be read.
    fault: tuple[str, str] | None = None
    # From a table, where a setting is typed as text and an empty cell means "not set".
    tabular: bool = False
    # What it takes to hand the row back as its file had it.
    separator: str | None = None
    arrow: ArrowRow | None = None
    formatted: dict[str, FormattedNumber] = field(default_factory=dict)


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

"""Numbers as people and models write them: 1,234.50, -$3, 1e-3, 3/4 and 50%."""

import re
from dataclasses import dataclass
from decimal import Context, Decimal

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)\-−])[-−][$€£¥]?)?  # but not the hyphen of 10-3 or COVID-19
    (?P<digits>
        (?:\d{1,3}(?:,\d{3})+(?!\d) | \d+)(?:\.\d+)?(?:e[-+]?\d{1,3}(?!\d))?
        | (?<![\w.])\.\d+
    )
    (?:/(?P<divisor>0*+\d+))?
    (?P<percent>\ ?(?:\\?%|percent\b))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
# GSM8K's mark. At the start of a longer line it is a heading in Markdown, as in `#### 1. Add up`.
_MARKED = re.compile(r"####[ \t]*([^\n]*\d[^\n]*)\s*\Z")
# Models write results in LaTeX, where the last number of a half would otherwise be 2.
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))")
# A float holds this many digits for certain, so 0.1 + 0.2 is 0.3.
_FLOAT = Context(prec=15, traps=[])


@dataclass(frozen=True)
class Number:
    value: Decimal
    percent: bool = False

    def same_as(self, other: "Number") -> bool:
        """Beside a plain number, 50% is both 50 and 0.5."""
        if self.percent == other.percent:
            return self.value == other.value
        percentage, plain = (self, other) if self.percent else (other, self)
        return plain.value in (percentage.value, percentage.value.scaleb(-2, _FLOAT))


def stated_numbers(text: str) -> list[Number]:
    """Those of the text, or the one that a last line marks with `####`."""
    text = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_THOUSANDS.sub(",", text))
    if marked := _MARKED.search(text[max(text.rfind("####"), 0) :]):
        return [_number(found) for found in _NUMBER.finditer(marked[1])][:1]
    return [_number(found) for found in _NUMBER.finditer(text)]


def only_number(text: str) -> Number | None:
    """The number that is the whole text."""
    found = _NUMBER.fullmatch(text.strip())
    return _number(found) if found else None


def _number(found: re.Match[str]) -> Number:
    value = Decimal(found["digits"].replace(",", ""))
    if value != value.to_integral_value():
        value = _FLOAT.plus(value)
    if found["divisor"]:
        value = _FLOAT.divide(value, Decimal(found["divisor"]))
    return Number(value.copy_negate() if found["minus"] else value, bool(found["percent"]))

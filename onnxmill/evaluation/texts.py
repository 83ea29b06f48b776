"""When two texts are the same answer."""

import re
import unicodedata

from onnxmill.evaluation.numbers import only_number
from onnxmill.prompts.template import as_text

_WRAPPINGS = {"**": "**", "*": "*", "`": "`", '"': '"', "'": "'", "“": "”"}
_FULL_STOPS = (".", "。")
# pandas writes 5 as 5.0 in a column that has gaps.
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
# Neither digits nor a minus sign, though the hyphen of 2-4 or COVID-19 may be there.
_NO_NUMBER_BEFORE = r"(?<!\d)(?<!\d[.,])(?<!(?<![\w)])-)"
_TRUTHS = {"true": "yes", "false": "no"}


def folded(text: str) -> str:
    """Without the differences of case, spacing, Unicode form and minus sign."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("−", "-").split())


def bare(cell: object) -> str:
    """Folded, and without a final full stop or the quotes and emphasis around it all."""
    text = _without_full_stop(folded(as_text(cell)))
    for opening, closing in _WRAPPINGS.items():
        inner = text[len(opening) : -len(closing)].strip()
        if inner and text.startswith(opening) and text.endswith(closing):
            text = _without_full_stop(inner)
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def is_same(answer: object, expected: object) -> bool:
    """Text such as 007 or 3.10 stays text. Only a cell that holds a number goes by its value."""
    given, wanted = bare(answer), bare(expected)
    if given in (wanted, _TRUTHS.get(wanted)):
        return True
    if isinstance(expected, str) and isinstance(answer, str):
        return False
    first, second = only_number(given), only_number(wanted)
    return first is not None and second is not None and first.same_as(second)


def is_within(answer: str, expected: object) -> bool:
    """A part of a longer number does not count: 4 is not in 42, 4.5, -4 or 1,400."""
    wanted = bare(expected)
    before = _NO_NUMBER_BEFORE if wanted[0].isdecimal() else ""
    after = r"(?:\.0+)?+(?![.,]?\d)" if wanted[-1].isdecimal() else ""
    return re.search(before + re.escape(wanted) + after, folded(answer)) is not None


def _without_full_stop(text: str) -> str:
    return text[:-1].rstrip() if len(text) > 1 and text.endswith(_FULL_STOPS) else text

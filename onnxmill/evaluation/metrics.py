"""One answer against one expected cell, as a score from 0 to 1."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from onnxmill.config.evaluate import Metric
from onnxmill.errors import BadInputError, brief
from onnxmill.evaluation.fields import Document, field_matches, find_json
from onnxmill.evaluation.numbers import Number, stated_numbers
from onnxmill.evaluation.texts import is_same, is_within
from onnxmill.prompts.readers.columns import quoted
from onnxmill.prompts.row_input import is_empty
from onnxmill.prompts.template import as_text

# A spreadsheet's error, and an accountant's negatives, which would be read without their sign.
_NOT_ITS_DIGITS = re.compile(r"#DIV/0!|\W*\([^()]*\)|[^-−]*\d\s*[-−]")


class Expected(Protocol):
    def score(self, answer: str) -> float: ...


def read_expected(cell: Any, metric: Metric, labels: Sequence[str] = ()) -> Expected | None:
    """None if the cell is empty. Raises `BadInputError` if the metric cannot read it."""
    if _is_blank(cell):
        return None
    if labels:
        return ExpectedLabel(_label_of(cell, labels))
    if metric == "json":
        return ExpectedFields(_document_in(cell))
    # A list holds several right answers.
    accepted = [one for one in (cell if isinstance(cell, list) else [cell]) if not _is_blank(one)]
    if any(isinstance(one, list | dict) for one in accepted):
        raise BadInputError("It holds JSON, which only the metric json can score.")
    if not accepted:
        return None
    if metric == "number":
        return ExpectedNumber([_number_in(one) for one in accepted])
    return ExpectedText(accepted, whole=metric == "exact")


@dataclass(frozen=True)
class ExpectedLabel:
    label: str

    def score(self, answer: str) -> float:
        return float(answer == self.label)


@dataclass(frozen=True)
class ExpectedText:
    accepted: list[Any]
    whole: bool

    def score(self, answer: str) -> float:
        matches = is_same if self.whole else is_within
        return float(any(matches(answer, one) for one in self.accepted))


@dataclass(frozen=True)
class ExpectedNumber:
    accepted: list[Number]

    def score(self, answer: str) -> float:
        numbers = stated_numbers(answer)
        return float(bool(numbers) and any(map(numbers[-1].same_as, self.accepted)))


@dataclass(frozen=True)
class ExpectedFields:
    document: Document
    prefilled: str = ""  # the start of the JSON, which the answer only continues

    def score(self, answer: str) -> float:
        return fmean(self.fields(answer).values())

    def fields(self, answer: str) -> dict[str, bool]:
        found = find_json(self.prefilled + answer, type(self.document))
        matches = field_matches(found, self.document)
        return {path: right and found is not None for path, right in matches}


def _is_blank(cell: Any) -> bool:
    return is_empty(cell) or (isinstance(cell, float) and math.isnan(cell))


def _label_of(cell: Any, labels: Sequence[str]) -> str:
    if (text := as_text(cell).strip()) in labels:
        return text
    alike = [label for label in labels if is_same(label, cell)]
    if len(alike) != 1:
        raise BadInputError(
            f"{brief(cell)} is not among the labels {quoted(labels)}. Correct it, or add the label."
        )
    return alike[0]


def _number_in(cell: Any) -> Number:
    numbers = stated_numbers(text := as_text(cell).strip())
    if len(numbers) != 1 or _NOT_ITS_DIGITS.fullmatch(text):
        raise BadInputError(
            f"{brief(cell)} is not one number. Write it as 1234.5 or -1,234.5, put #### before "
            "the one that counts, or choose another metric."
        )
    return numbers[0]


def _document_in(cell: Any) -> Document:
    try:
        # Python writes a gap in a pandas table as NaN, which no answer could equal.
        document = (
            json.loads(cell, parse_constant=lambda _: None) if isinstance(cell, str) else cell
        )
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict | list):
        raise BadInputError(
            f"{brief(cell)} is not a JSON object or list. Correct it (JSON takes double quotes), "
            "or choose another metric."
        )
    return document

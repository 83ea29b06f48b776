"""JSON in an answer, and which of the expected fields it has right."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeAlias

from onnxmill.evaluation.texts import is_same

Document: TypeAlias = dict[str, Any] | list[Any]

_FENCED = re.compile(r"```[a-z]*(.*?)```", re.DOTALL | re.IGNORECASE)
_MOST_STARTS_TRIED = 100


def find_json(text: str, kind: type[Document]) -> Document | None:
    """The first object or list in a code fence, or else in the text."""
    opening = r"\{" if kind is dict else r"\["
    for part in (*_FENCED.findall(text), text):
        passed = 0
        for start in islice(re.finditer(opening, part), _MOST_STARTS_TRIED):
            with suppress(RecursionError):
                try:
                    if start.start() >= passed:  # A piece of a broken document is no answer.
                        found: Document = json.JSONDecoder().raw_decode(part, start.start())[0]
                        return found
                except ValueError as error:
                    passed = getattr(error, "pos", len(part))
    return None


def field_matches(answer: Any, expected: Any, path: str = "") -> Iterator[tuple[str, bool]]:
    """Each expected field by its path, such as `address.city`. A list is one field."""
    if not (isinstance(expected, dict) and expected):
        yield path, _is_equal(answer, expected)
        return
    for key, value in expected.items():
        given = answer.get(key) if isinstance(answer, dict) else None
        yield from field_matches(given, value, f"{path}.{key}" if path else key)


def _is_equal(answer: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        if not isinstance(answer, list) or len(answer) != len(expected):
            return False
        pairs = zip(answer, expected, strict=True)
        return all(right for pair in pairs for _, right in field_matches(*pair))
    # A field that is absent is null, as Parquet has it.
    if any(value is None or isinstance(value, list | dict) for value in (answer, expected)):
        return bool(answer == expected)
    return is_same(answer, expected)

"""`--template`: text with `{column}` in it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from onnxmill.batch.readers.record import column_key
from onnxmill.errors import BadInputError

# Braces around anything with a quote in it are an example of JSON, and stay as they are.
_MARKUP = re.compile(r"""\{\{|\}\}|\{([^{}"\n]*\w[^{}"\n]*)\}|[{}]""")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = frozenset(column_key(name) for name in _MARKUP.findall(text) if name)
        # If the braces balance with every pair taken as an escape, that is what was meant.
        braces = [found[0][0] for found in _MARKUP.finditer(text) if not found[1]]
        self._nests = braces.count("{") != braces.count("}")
        if not self.columns:
            raise BadInputError(
                'The template names no column. Put one in single braces: "Sum up: {text}".'
            )

    def render(self, cells: Mapping[str, Any]) -> str:
        """`cells` is by column key. What a cell holds is never read as a template."""
        unclosed: list[str] = []

        def replace(found: re.Match[str]) -> str:
            if found[1]:
                return as_text(cells[column_key(found[1])])
            if found[0][0] == "{":
                unclosed.append(found[0])
                return "{"
            # A pair that closes two single braces ends nested JSON, and is no escape.
            closed = 2 if self._nests and found[0] == "}}" and unclosed[-2:] == ["{", "{"] else 1
            del unclosed[-closed:]
            return "}" * closed

        return _MARKUP.sub(replace, self._text)


def as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

"""`--template`: text with `{column}` in it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from onnxmill.engine.request import RequestError
from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.chats import unpacked
from onnxmill.prompts.readers.columns import WantedColumns, column_key, quoted

# Braces around anything with a quote in it are an example of JSON, and stay as they are,
# unless the quotes are those of a subscript.
_MARKUP = re.compile(r"""\{\{|\}\}|\{([^{}"\n\w]*+\w(?:\["[^{}"\n]*"\]|[^{}"\n])*+)\}|[{}]""")
_LAST_STEP = re.compile(r"""(?:\[\s*["']?([^\[\]]+?)["']?\s*\]|\.(\w+))\s*$""")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self._paths = {name: _paths(name) for name in _MARKUP.findall(text) if name}
        choices = (tuple(reversed(paths)) for paths in self._paths.values())
        self.wanted = WantedColumns(tuple(dict.fromkeys(choices)))
        # If the braces balance with every pair taken as an escape, that is what was meant.
        braces = [found[0][0] for found in _MARKUP.finditer(text) if not found[1]]
        self._nests = braces.count("{") != braces.count("}")
        if not self._paths:
            raise BadInputError(
                'The template names no column. Put one in single braces: "Sum up: {text}".'
            )

    def render(self, cells: Mapping[str, Any]) -> str:
        """`cells` is by column key. What a cell holds is never read as a template."""
        unclosed: list[str] = []

        def replace(found: re.Match[str]) -> str:
            if found[1]:
                return as_text(self._look_up(found[1], cells))
            if found[0][0] == "{":
                unclosed.append(found[0])
                return "{"
            # A pair that closes two single braces ends nested JSON, and is no escape.
            closed = 2 if self._nests and found[0] == "}}" and unclosed[-2:] == ["{", "{"] else 1
            del unclosed[-closed:]
            return "}" * closed

        return _MARKUP.sub(replace, self._text)

    def _look_up(self, name: str, cells: Mapping[str, Any]) -> Any:
        key, steps = next(path for path in self._paths[name].items() if path[0] in cells)
        value = cells[key]
        for step in steps:
            value = unpacked(value)
            try:
                value = value[int(step) if isinstance(value, list) else _own_key(step, value)]
            except (LookupError, ValueError):
                message = f"The row has no {{{name}}}: {_described(value)}, with no {step!r}."
                raise RequestError(message, "missing_column") from None
        return value


def _paths(name: str) -> dict[str, list[str]]:
    """Each column that `a[0].b` may mean, with the steps into its cell.

    The longest is first, since a column may itself be named `price [usd]` or `user.name`.
    """
    steps: list[str] = []
    paths = {column_key(name): steps}
    while (step := _LAST_STEP.search(name)) and (name := name[: step.start()]).strip():
        steps = [step[1] or step[2], *steps]
        paths[column_key(name)] = steps
    return paths


def _own_key(step: str, value: Any) -> str:
    """The object's spelling of a key, which is matched as loosely as a column's name."""
    if not isinstance(value, dict):
        raise KeyError(step)
    return step if step in value else {column_key(key): key for key in value}[column_key(step)]


def _described(value: Any) -> str:
    if isinstance(value, list):
        return f"it has a list of {len(value):,}"
    if isinstance(value, dict):
        return f"it has an object of {quoted(value)}"
    return "it has an empty cell" if value in (None, "") else "it has a single value"


def as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

"""Reads one tool call from a place in a text, in each syntax that models write.

Each reader raises ValueError where the text is not a whole call.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from onnxmill.engine.schemas.reading import Schema, SchemaReader, UnenforceableError


class ReadCall(NamedTuple):
    name: str
    arguments: Any
    end: int


# (the text, where to start, each function's schema by its name)
CallReader: TypeAlias = Callable[[str, int, Mapping[str, Schema]], ReadCall]

_json_at = json.JSONDecoder(strict=False).raw_decode  # Models put real line breaks in strings.
_XML_CALL = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_GEMMA_CALL = re.compile(r"call:([\w.-]+)(\{.*?\})\s*<tool_call\|>", re.DOTALL)
_GEMMA_TEXT_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([\w$.-][\w$. -]*)(?=:)', re.S)


def json_object(text: str, start: int, _: Mapping[str, Schema]) -> ReadCall:
    match _json_at(text, start):
        case {"name": str(name), **rest}, end:
            arguments = rest.get("arguments", rest.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            return ReadCall(name, arguments, end)
    raise ValueError


def json_after(head: str) -> CallReader:
    """For arguments in JSON, behind a pattern whose one group is the function's name."""
    pattern = re.compile(rf"{head}\s*")

    def read(text: str, start: int, _: Mapping[str, Schema]) -> ReadCall:
        found = _matched(pattern, text, start)
        return ReadCall(found[1], *_json_at(text, found.end()))

    return read


def xml_or_json(text: str, start: int, functions: Mapping[str, Schema]) -> ReadCall:
    if text.startswith("{", start):
        return json_object(text, start, functions)
    found = _matched(_XML_CALL, text, start)
    name, schema = found[1], functions.get(found[1], {})
    arguments = {key: _typed(value, key, schema) for key, value in _XML_ARGUMENT.findall(found[2])}
    return ReadCall(name, arguments, found.end())


def gemma_or_json(text: str, start: int, functions: Mapping[str, Schema]) -> ReadCall:
    """Gemma's keys are bare, and a token quotes its strings."""
    with suppress(ValueError):
        return json_after(r"call:([\w.-]+)")(text, start, functions)
    found = _matched(_GEMMA_CALL, text, start)
    quoted = _GEMMA_TEXT_OR_KEY.sub(lambda one: json.dumps(one[2] or one[1]), found[2])
    return ReadCall(found[1], json.loads(quoted), found.end())


def _matched(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if found := pattern.match(text, start):
        return found
    raise ValueError


def _typed(spelled: str, key: str, schema: Schema) -> Any:
    """XML does not tell 7 from "7", so the schema must."""
    try:
        value = _PYTHON_WORDS[spelled] if spelled in _PYTHON_WORDS else json.loads(spelled)
    except ValueError:
        return spelled
    reader, types = SchemaReader(schema), set[str]()
    with suppress(UnenforceableError, AttributeError, TypeError):  # Nothing has checked the schema.
        types = types.union(
            *map(reader.types, reader.members([schema.get("properties", {}).get(key)]))
        )
    is_text = "string" in types and not (value is None and "null" in types)
    return spelled if is_text else value

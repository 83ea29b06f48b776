"""Fields that hold any JSON. A request keeps them as text, which is ordered and can key a cache."""

import json
from collections.abc import Iterator
from contextlib import suppress

from onnxmill.errors import invalid

MAX_JSON_BYTES = 256_000
MAX_JSON_DEPTH = 64


def json_text(value: object, param: str, what: str) -> str:
    level: list[object] = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [child for node in level for child in _children(node)]
    if level:
        raise invalid(param, f"has {what} nested over {MAX_JSON_DEPTH} deep")
    try:
        text = json.dumps(value, allow_nan=False)
        json.dumps(value, ensure_ascii=False).encode()  # Half of a surrogate pair is not text.
    except (TypeError, ValueError):
        raise invalid(param, f"has {what} that is not plain JSON") from None
    if len(text) > MAX_JSON_BYTES:
        raise invalid(param, f"has {what} of over {MAX_JSON_BYTES:,} bytes")
    return text


def parsed(value: object) -> object:
    """The value that JSON text stands for. Anything else is left to the field's own check."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _children(node: object) -> Iterator[object]:
    if isinstance(node, dict | list):
        yield from node.values() if isinstance(node, dict) else node

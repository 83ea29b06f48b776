"""Chats as data sets store them, turned into OpenAI's messages."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_TEXT_KEYS = ("content", "value", "text", "message")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
}
_OPENS_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_OPENS_CHAT = re.compile(rf"""{_OPENS_OBJECTS.pattern}(role|from|content)["']""")
_MOST_LITERAL_CHARACTERS = 2**18  # Python's parser may take hundreds of bytes for each


def unpacked(cell: Any) -> Any:
    """The list or object that a cell spells out, as JSON or as pandas writes it. Else the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        if len(cell) <= _MOST_LITERAL_CHARACTERS:
            with (
                suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
                warnings.catch_warnings(action="ignore"),
            ):
                return json.loads(json.dumps(ast.literal_eval(cell.strip())))
    return cell


def as_chat(cell: Any) -> list[Any] | None:
    """The messages in a cell, if it is a list of turns. The engine checks each of them."""
    if isinstance(cell, str):
        cell = unpacked(cell) if _OPENS_OBJECTS.match(cell) else None
    elif isinstance(cell, dict) and all(isinstance(values, list) for values in cell.values()):
        # The `datasets` library may store a list of turns as one list for each of their keys.
        aligned = len(set(map(len, cell.values()))) == 1
        turns = zip(*cell.values(), strict=True)
        cell = [dict(zip(cell, turn, strict=True)) for turn in turns] if aligned else None
    if isinstance(cell, list) and cell and _is_turn(cell[0]):
        return [_message(turn) if _is_turn(turn) else turn for turn in cell]
    return None


def is_broken_chat(cell: Any) -> bool:
    """Whether text opens a list of turns that cannot be parsed, as when Excel has cut it."""
    if not (isinstance(cell, str) and _OPENS_CHAT.match(cell)):
        return False
    with suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(cell.lstrip())  # a prompt may quote a chat, and go on
        return False
    return True


def _is_turn(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and any(isinstance(item.get(key), str) for key in _SPEAKER_KEYS)
        and any(key in item for key in _TEXT_KEYS)
    )


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    speaker = next(turn[key] for key in _SPEAKER_KEYS if isinstance(turn.get(key), str))
    speaker = speaker.strip().lower()
    role = _ROLES.get(speaker, speaker)
    if "content" in turn and turn.get("role") is not None:
        return turn | {"role": role}
    text = next((turn[key] for key in _TEXT_KEYS if turn.get(key) is not None), None)
    return {"role": role, "content": text}

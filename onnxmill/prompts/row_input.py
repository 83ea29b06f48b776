"""What a simple row asks: a `prompt` or `messages`, from text or a chat in one of its cells."""

from typing import Any, NamedTuple

from onnxmill.engine.request import RequestError
from onnxmill.prompts.readers.chats import as_chat, is_broken_chat, unpacked
from onnxmill.prompts.readers.columns import quoted
from onnxmill.prompts.readers.raw_row import Note, RawRow
from onnxmill.prompts.template import as_text


class Reading(NamedTuple):
    raw: bool
    continues: bool  # A chat's last turn is the start of the answer.
    note: Note


def chosen_input(column: str, cell: Any, reading: Reading) -> dict[str, Any]:
    """From the cell that --prompt-column names."""
    if chat := _chat_in(column, cell, reading.raw):
        return {"messages": _up_to_last_question(column, chat, reading)}
    if isinstance(cell, list | dict):
        raise _not_text(column, cell)
    return {"prompt": as_text(cell)}


def own_input(row: RawRow, cells: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """The `prompt` or `messages` of a row, when no flag says where it is."""
    prompt, messages = cells.get("prompt"), cells.get("messages")
    if not is_empty(messages):
        if not is_empty(prompt):
            message = "The row has both `prompt` and `messages`. Choose with --prompt-column."
            raise RequestError(message, param="messages")
        chat = as_chat(messages)
        if chat and _is_answer(chat[-1]) and not reading.continues:
            reading.note(
                "A chat in `messages` ends with the assistant's turn, so the model writes one "
                "more after it. To answer in its place, pass --prompt-column messages. To "
                "go on with it, pass --continue-final-message."
            )
        return {"messages": chat or unpacked(messages)}
    if "prompt" in cells or "messages" in cells:
        # A string under `prompt` in JSON is what its writer meant, whatever it looks like.
        is_typed = isinstance(prompt, str) and not row.tabular
        if not is_typed and (chat := _chat_in("prompt", prompt, reading.raw)):
            return {"messages": _up_to_last_question("prompt", chat, reading)}
        if isinstance(prompt, list | dict) and not reading.raw:
            raise _not_text("prompt", prompt)
        return {"prompt": "" if prompt is None else prompt}
    chats = {name: chat for name, cell in row.fields.items() if (chat := as_chat(cell))}
    if len(chats) != 1:
        raise _no_input(row, chats)
    return {"messages": _up_to_last_question(*chats.popitem(), reading)}


def _chat_in(column: str, cell: Any, raw: bool) -> list[Any] | None:
    if raw and isinstance(cell, str):
        return None
    chat = as_chat(cell)
    if chat is None and is_broken_chat(cell):
        raise RequestError(
            f"{quoted([column])} looks like a list of turns, but is not valid JSON. Correct "
            f"it, or send it as text with --template '{{{column}}}'."
        )
    return chat


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _is_answer(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "assistant"


def _up_to_last_question(column: str, chat: list[Any], reading: Reading) -> list[Any]:
    """A data set's chat ends with the answer to learn from, which the model must not be shown."""
    if reading.continues:
        return chat
    end = len(chat)
    while end and _is_answer(chat[end - 1]):
        end -= 1
    if not end:
        raise RequestError(f"The chat in {quoted([column])} has no turn to answer. Add a user's.")
    if end < len(chat):
        reading.note(
            f"A chat in {quoted([column])} ends with the assistant's turn. That turn is left out, "
            "and the model answers in its place. To keep it, put the chat in `messages` and pass "
            "no --prompt-column."
        )
    return chat[:end]


def _no_input(row: RawRow, chats: dict[str, Any]) -> RequestError:
    if chats:
        message = f"The row has chats in {quoted(chats)}. Choose one with --prompt-column."
        return RequestError(message, "ambiguous_column")
    lists = (name for name, cell in row.fields.items() if cell and isinstance(cell, list))
    example = next((f", as in --template '{{{name[:40]}[0]}}'" for name in lists), "")
    return RequestError(
        f"The row has no `prompt` or `messages`, but {quoted(row.fields) or 'nothing'}. "
        f"Choose a key with --prompt-column or --template{example}.",
        "missing_column",
    )


def _not_text(column: str, cell: list[Any] | dict[str, Any]) -> RequestError:
    kind, part = ("a list", "0") if isinstance(cell, list) else ("an object", next(iter(cell), ""))
    return RequestError(
        f"{quoted([column])} holds {kind}, not text or a chat with roles. Choose a part of it "
        f"with --template '{{{column}[{part[:40]}]}}', or send it all as JSON with "
        f"--template '{{{column}}}'.",
        param="prompt",
    )

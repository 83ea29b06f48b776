"""A file of one JSON object may be a whole table, in one of the layouts that pandas writes."""

from collections.abc import Iterable, Iterator
from typing import Any

from onnxmill.prompts.readers.chats import as_chat
from onnxmill.prompts.readers.columns import PROMPT_COLUMNS, WantedColumns, distinct, quoted
from onnxmill.prompts.readers.raw_row import Note

_IF_ONE_ROW = "If the file is one row, put [ and ] around it."


def rows_within(
    whole: dict[str, Any], wanted: WantedColumns, named_json: bool, note: Note
) -> Iterable[Any] | None:
    """The table's rows, or None if the object is itself a row."""
    match whole:
        case {"columns": [*names], "data": [*rows], **rest} if rest.keys() <= {"index"}:
            return _split(distinct(map(str, names)), rows)
        case {"name": name, "index": _, "data": [*cells], **rest} if not rest:  # a Series' "split"
            return ({str(name or "prompt"): cell} for cell in cells)
        case {"schema": {"fields": _}, "data": [*rows]}:  # "table"
            return rows
    if _are_numbers(whole):  # "index", or a Series
        return ({"prompt": row} if isinstance(row, str) else row for row in whole.values())
    parts = list(whole.values())
    if parts and all(isinstance(part, dict) and not as_chat(part) for part in parts):
        if _are_numbers(parts[0]) and _are_aligned(parts):  # "columns", the default
            return ({name: whole[name][label] for name in whole} for label in parts[0])
        is_openai_line = "body" in whole and wanted == PROMPT_COLUMNS
        return _labelled(whole, wanted, note) if named_json and not is_openai_line else None
    return None if wanted.is_among(whole) else _wrapped(whole, wanted, note)


def _split(names: list[str], rows: list[Any]) -> Iterator[Any]:
    """A row that does not fit the names stays as it is, and becomes an error."""
    for row in rows:
        fits = isinstance(row, list) and len(row) == len(names)
        yield dict(zip(names, row, strict=True)) if fits else row


def _labelled(whole: dict[str, Any], wanted: WantedColumns, note: Note) -> Iterator[Any] | None:
    """With names for row labels, a table looks just like one row of objects."""
    parts = list(whole.values())
    if wanted.is_among(parts[0]) and not wanted.is_among(whole):
        note(f'It is read in pandas\' "index" layout, as rows {quoted(whole, 3)}. {_IF_ONE_ROW}')
        return ({"index": label} | row for label, row in whole.items())
    if parts[0] and _are_aligned(parts):
        labels = parts[0]
        note(f'It is read in pandas\' "columns" layout, as rows {quoted(labels, 3)}. {_IF_ONE_ROW}')
        return ({"index": at} | {name: whole[name][at] for name in whole} for at in labels)
    return None


def _wrapped(whole: dict[str, Any], wanted: WantedColumns, note: Note) -> list[Any] | None:
    """As in `{"data": [...]}`, which many programs write."""
    lists = {
        name: part
        for name, part in whole.items()
        if isinstance(part, list) and part and isinstance(part[0], dict) and not as_chat(part)
    }
    if len(lists) != 1 or any(map(as_chat, whole.values())):
        return None
    name, rows = lists.popitem()
    note(f"Its rows are read from {quoted([name])}, and its other keys are unused. {_IF_ONE_ROW}")
    return rows


def _are_numbers(labels: dict[str, Any]) -> bool:
    return bool(labels) and all(label.isdecimal() for label in labels)


def _are_aligned(columns: list[dict[str, Any]]) -> bool:
    return all(column.keys() == columns[0].keys() for column in columns)

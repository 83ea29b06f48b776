"""`results.csv` and `results.parquet`: the user's own columns, with the answer beside them."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from onnxmill.batch.job import ColumnType, Job
from onnxmill.prompts.readers.columns import column_key
from onnxmill.prompts.rows import PromptRow
from onnxmill.prompts.template import as_text

# Takes a block's finished rows, each with the body of its response.
WriteRows: TypeAlias = Callable[[list[tuple[PromptRow, dict[str, Any]]]], None]
_WriteCells: TypeAlias = Callable[[list[list[Any]]], None]

# Spreadsheets skip white space before a formula, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")
_ROW_GROUP_BYTES = 16 * 2**20


@contextmanager
def open_table(job: Job, path: Path) -> Iterator[WriteRows]:
    own = dict(job.columns)
    has_id = not {"id", "custom_id"}.isdisjoint(map(column_key, own))
    added = ["answer", *(f"answer_{number}" for number in range(2, job.most_choices + 1))]
    added += ["finish_reason", "error"] + ([] if has_id else ["custom_id"])
    taken = set(map(column_key, own))
    columns: dict[str, ColumnType] = own | {_free_name(name, taken): "text" for name in added}

    def cells(row: PromptRow, body: dict[str, Any]) -> list[Any]:
        choices = body.get("choices", [])
        texts = [c["message"]["content"] if "message" in c else c["text"] for c in choices]
        return [
            *(row.columns.get(name) for name in own),
            *texts,
            *[None] * (job.most_choices - len(texts)),
            choices[0]["finish_reason"] if choices else None,
            body["error"]["message"] if "error" in body else None,
            *([] if has_id else [row.id]),
        ]

    with (_csv if job.format == "csv" else _parquet)(path, columns) as write:
        yield lambda rows: write([cells(row, body) for row, body in rows])


def _free_name(name: str, taken: set[str]) -> str:
    """An input may have an `answer` of its own, such as the expected one."""
    while name in taken:
        name = f"model_{name}"
    return name


def inert(text: str) -> str:
    """Text that no spreadsheet will run. A plain signed number is safe as it is."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


@contextmanager
def _csv(path: Path, columns: dict[str, ColumnType]) -> Iterator[_WriteCells]:
    # Excel needs the mark to read UTF-8. Quoting all keeps a `;` from starting a cell.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(map(inert, columns))
        yield lambda rows: writer.writerows([inert(as_text(c)) for c in row] for row in rows)


@contextmanager
def _parquet(path: Path, columns: dict[str, ColumnType]) -> Iterator[_WriteCells]:
    import pyarrow as arrow
    import pyarrow.parquet

    types = {"bool": arrow.bool_(), "int": arrow.int64(), "float": arrow.float64()}
    casts: dict[str, Callable[[Any], Any]] = {"bool": bool, "int": int, "float": float}
    casts = dict.fromkeys(columns.values(), as_text) | casts
    schema = arrow.schema([(name, types.get(t, arrow.string())) for name, t in columns.items()])
    group: list[Any] = []

    def flush() -> None:
        writer.write_table(arrow.Table.from_batches(group, schema))
        group.clear()

    def write(rows: list[list[Any]]) -> None:
        arrays = [
            [None if row[at] is None else casts[kind](row[at]) for row in rows]
            for at, kind in enumerate(columns.values())
        ]
        group.append(arrow.record_batch(arrays, schema=schema))
        if sum(batch.nbytes for batch in group) >= _ROW_GROUP_BYTES:
            flush()

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        yield write
        flush()

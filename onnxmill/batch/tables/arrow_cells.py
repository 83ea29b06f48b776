"""A Parquet or Arrow input's cells, kept as Arrow from the plan to the merge.

JSON cannot tell bytes from text, or hold nanoseconds or a NaN. So a block's cells are also stored
as they came: a line for each run of rows with one schema, which holds the index of the first and
an Arrow stream in base64.
"""

import base64
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from onnxmill.prompts.rows import PromptRow


class ArrowSurvey:
    """Finds the columns that have one and the same Arrow type in every file that fills them."""

    def __init__(self) -> None:
        self._types: dict[str, Any] = {}  # None where files disagree
        self._last_schema = None

    def observe(self, row: PromptRow) -> None:
        if row.arrow is None:
            self._types |= {name: None for name, cell in row.columns.items() if cell is not None}
        elif row.arrow.schema is not self._last_schema:
            self._last_schema = row.arrow.schema
            for field in (field for field in row.arrow.schema if str(field.type) != "null"):
                if self._types.setdefault(field.name, field.type) != field.type:
                    self._types[field.name] = None

    def stored_schema(self) -> str | None:
        kept = {name: kind for name, kind in self._types.items() if kind and _fits_parquet(kind)}
        if not kept:
            return None
        import pyarrow

        return base64.b64encode(pyarrow.schema(kept).serialize()).decode()


def _fits_parquet(kind: Any) -> bool:
    import pyarrow.parquet

    try:
        table = pyarrow.table({"cell": pyarrow.nulls(1, kind)})
        pyarrow.parquet.write_table(table, pyarrow.BufferOutputStream())
    except pyarrow.ArrowException:
        return False
    return True


def read_schema(stored: str | None) -> Any:
    import pyarrow

    if stored is None:
        return pyarrow.schema([])
    return pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(stored)))


def arrow_lines(rows: list[PromptRow]) -> Iterator[bytes]:
    """A row of another format gets a line with no stream."""
    for _, group in groupby(
        enumerate(rows), lambda each: each[1].arrow and id(each[1].arrow.schema)
    ):
        (start, first), *rest = group
        stream = _stream([first, *(row for _, row in rest)]) if first.arrow else b""
        yield b"%d %s\n" % (start, base64.b64encode(stream))


def _stream(rows: list[PromptRow]) -> Any:
    import pyarrow

    schema, sink = rows[0].arrow.schema, pyarrow.BufferOutputStream()
    # Rows that follow each other in one batch are as far apart there as here.
    runs = groupby(
        enumerate(rows), lambda each: (id(each[1].arrow.batch), each[1].arrow.at - each[0])
    )
    with pyarrow.ipc.new_stream(sink, schema) as writer:
        for _, run in runs:
            (_, first), *rest = run
            columns = first.arrow.batch.slice(first.arrow.at, 1 + len(rest)).columns
            typed = map(_as_declared, columns, schema.types)
            writer.write_batch(pyarrow.record_batch(list(typed), schema=schema))
    return sink.getvalue()


def _as_declared(column: Any, kind: Any) -> Any:
    import pyarrow

    if column.type == kind:
        return column
    try:
        # The copy leaves out the rest of the batch, which a cast would otherwise spell out too.
        return pyarrow.concat_arrays([column]).cast(kind)
    except pyarrow.ArrowNotImplementedError:
        return pyarrow.array(column.to_pylist(), kind)


def typed_columns(lines: list[bytes], schema: Any, wanted: list[int]) -> dict[str, Any]:
    """The columns of `schema`, for the rows of the block whose indices are `wanted`."""
    import pyarrow

    tables = {}
    for line in lines:
        start, _, stream = line.strip().partition(b" ")
        tables[int(start)] = stream and pyarrow.ipc.open_stream(base64.b64decode(stream)).read_all()
    ends = [*list(tables)[1:], wanted[-1] + 1]
    columns = {}
    for field in schema:
        chunks = []
        for (first, table), end in zip(tables.items(), ends, strict=False):
            if table and field.name in table.schema.names and table[field.name].type == field.type:
                chunks += table[field.name].chunks
            else:
                chunks.append(pyarrow.nulls(max(0, end - first), field.type))
        columns[field.name] = _taken(pyarrow.chunked_array(chunks, field.type), wanted)
    return columns


def _taken(column: Any, wanted: list[int]) -> Any:
    """By slices, since Arrow's `take` lacks some types."""
    import pyarrow

    if len(column) == len(wanted):
        return column
    chunks = [chunk for at in wanted for chunk in column.slice(at, 1).chunks]
    return pyarrow.chunked_array(chunks, column.type)

"""`results.parquet`"""

from collections.abc import Callable, Iterable
from datetime import date, datetime
from pathlib import Path
from typing import Any

from onnxmill.batch.job import ColumnType, Job
from onnxmill.batch.tables.arrow_cells import read_schema, typed_columns
from onnxmill.batch.tables.column_types import item_type
from onnxmill.batch.tables.layout import FinishedBlock, Layout
from onnxmill.prompts.template import as_text

_ROW_GROUP_BYTES = 16 * 2**20
# Arrow's name for each type, and what makes its value of a cell.
_TYPES: dict[ColumnType, tuple[str, Callable[[Any], Any]]] = {
    "empty": ("string", as_text),
    "text": ("string", as_text),
    "bool": ("bool", bool),
    "int": ("int64", int),
    "float": ("float64", float),
    "date": ("date32", date.fromisoformat),
    "datetime": ("timestamp[us]", datetime.fromisoformat),
}


def write_parquet(job: Job, layout: Layout, blocks: Iterable[FinishedBlock], path: Path) -> None:
    import pyarrow.parquet

    kept = read_schema(job.arrow_schema)
    types = {name: _arrow_type(kind) for name, kind in layout.columns.items()}
    schema = pyarrow.schema(types | dict(zip(kept.names, kept.types, strict=True)))

    def table_of(block: FinishedBlock) -> Any:
        columns = typed_columns(block.arrow_lines, kept, list(block.rows))
        by_column = zip(*layout.cells(block), strict=True)
        for (name, kind), cells in zip(layout.columns.items(), by_column, strict=True):
            if name not in columns:
                columns[name] = pyarrow.array([_value(cell, kind) for cell in cells], types[name])
        return pyarrow.table(columns, schema=schema)

    group, size = [pyarrow.Table.from_batches([], schema)], 0
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for table in map(table_of, blocks):
            group.append(table)
            if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(group))
                group, size = group[:1], 0
        writer.write_table(pyarrow.concat_tables(group))


def _arrow_type(kind: ColumnType) -> Any:
    import pyarrow

    items = item_type(kind)
    return pyarrow.list_(_arrow_type(items)) if items else pyarrow.type_for_alias(_TYPES[kind][0])


def _value(cell: Any, kind: ColumnType) -> Any:
    if cell is None:
        return None
    items = item_type(kind)
    return [_value(item, items) for item in cell] if items else _TYPES[kind][1](cell)

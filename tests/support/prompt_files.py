"""Small prompt files, and what their rows came to."""

import io

import pyarrow
import pyarrow.parquet

from onnxmill.config.job import JobSettings
from onnxmill.prompts.files import list_input
from onnxmill.prompts.rows import read_rows


def rows_when_saved(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(list_input(str(folder / name)), JobSettings(**options)))


def parquet(content, **options):
    """From a list of rows, or from arrays by column."""
    make = pyarrow.Table.from_pylist if isinstance(content, list) else pyarrow.table
    pyarrow.parquet.write_table(make(content), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def texts(rows):
    return [(r.id, r.fault.code if r.fault else r.request.messages[-1].content) for r in rows]


def asked(rows):
    return [text for _, text in texts(rows)]

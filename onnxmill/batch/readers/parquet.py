"""Parquet, a few rows at a time."""

import base64
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from onnxmill.batch.readers.delimited import Wanted, missing_columns
from onnxmill.batch.readers.record import MAX_RECORD_CHARACTERS, Record, column_key, too_long
from onnxmill.errors import BadInputError


def read_parquet(stream: IO[bytes], wanted: Wanted) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    # The format keeps its index at the end, so it cannot be read as it arrives.
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        try:
            file = pyarrow.parquet.ParquetFile(copy, buffer_size=2**20, pre_buffer=False)
            names = file.schema_arrow.names
            if not any(keys <= set(map(column_key, names)) for keys in wanted):
                raise missing_columns(wanted, names)
            batches = file.iter_batches(batch_size=64, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                if any(value is not None for value in row.values()):
                    yield _record(f"row {number}", _plain(row))
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise BadInputError(f"It is damaged Parquet ({error}). Write it again.") from None


def _record(place: str, row: dict[str, Any]) -> Record:
    if sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_RECORD_CHARACTERS:
        return too_long(place)
    return Record(place, row, tabular=True)


def _plain(value: Any) -> Any:
    """The value in the types that JSON has."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)

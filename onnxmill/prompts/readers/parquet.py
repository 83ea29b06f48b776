"""Parquet, a few rows at a time."""

import base64
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.chats import as_chat
from onnxmill.prompts.readers.columns import PROMPT_COLUMNS, WantedColumns, distinct
from onnxmill.prompts.readers.raw_row import (
    MAX_ROW_CHARACTERS,
    RawRow,
    check_blank_rows,
    check_expansion,
    too_long,
)

_BATCH_ROWS = 64
_BATCH_BYTES = 32 * 2**20
# A value is stored once however often it repeats, so rows of ordinary size expand at any ratio.
_ORDINARY_ROW_BYTES = 2**20
_LONG_ROWS_ALLOWANCE = 256 * 2**20
_REMEDY = "Remove its longest cells, or save it as JSONL."


def read_parquet(stream: IO[bytes], wanted: WantedColumns) -> Iterator[RawRow]:
    import pyarrow

    # The format keeps its index at the end, so it cannot be read as it arrives.
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        try:
            yield from _named_rows(copy, copy.tell(), wanted)
        except MemoryError:
            raise BadInputError(f"It needs more memory than there is. {_REMEDY}") from None
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise BadInputError(f"It is damaged Parquet ({error}). Write it again.") from None


def _named_rows(copy: IO[bytes], file_bytes: int, wanted: WantedColumns) -> Iterator[RawRow]:
    import pyarrow.parquet

    names = distinct(pyarrow.parquet.read_schema(copy).names)
    has_prompts = wanted.is_among(names)
    if not has_prompts and wanted != PROMPT_COLUMNS:
        raise wanted.refusal(names)
    blank = 0
    for number, cells in enumerate(_cell_lists(copy, file_bytes), start=1):
        if cells is None:
            yield too_long(f"row {number}")
        elif all(cell is None for cell in cells):
            check_blank_rows(blank := blank + 1, number)
        elif has_prompts := has_prompts or any(map(as_chat, cells)):
            yield RawRow(f"row {number}", dict(zip(names, cells, strict=True)), tabular=True)
        else:
            raise wanted.refusal(names)


def _cell_lists(copy: IO[bytes], file_bytes: int) -> Iterator[Sequence[Any] | None]:
    """Each row's cells, or None for a row that is too long."""
    long_bytes = 0
    for batch in _batches(copy, file_bytes):
        if _is_light(batch):
            yield from zip(*map(_cells, batch.columns), strict=True)
            continue
        for at in range(len(batch)):
            columns = batch.slice(at, 1).columns
            weight = sum(map(_weight, columns))
            long_bytes += max(0, weight - _ORDINARY_ROW_BYTES)
            check_expansion(long_bytes - _LONG_ROWS_ALLOWANCE, file_bytes, _REMEDY)
            yield None if weight > MAX_ROW_CHARACTERS else [_cells(c)[0] for c in columns]


def _batches(copy: IO[bytes], file_bytes: int) -> Iterator[Any]:
    """Batches that are sized, or refused, by what the file's index says of each row group."""
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(copy)
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        chunks = [group.column(at) for at in range(group.num_columns)]
        list_items = [chunk.num_values - group.num_rows for chunk in chunks]
        size = sum(chunk.total_uncompressed_size for chunk in chunks) + 8 * sum(list_items)
        check_expansion(size, file_bytes, _REMEDY)
        # One list can repeat a long text without end, so such texts stay in their dictionary.
        repeating = [
            chunk.path_in_schema
            for chunk, items in zip(chunks, list_items, strict=True)
            if items and chunk.has_dictionary_page and chunk.total_compressed_size < 2**20
        ]
        file = pyarrow.parquet.ParquetFile(
            copy, metadata=metadata, read_dictionary=repeating, buffer_size=2**20, pre_buffer=False
        )
        # Each row may repeat a cell that is as long as the whole group.
        rows = min(max(_BATCH_BYTES // max(size, 1), 1), _BATCH_ROWS)
        yield from file.iter_batches(rows, row_groups=[index], use_threads=False)


def _is_light(batch: Any) -> bool:
    """Most batches show by their bytes alone that no row is long."""
    return all(
        (_weight(column) if "dictionary<" in str(column.type) else column.nbytes)
        <= _ORDINARY_ROW_BYTES // batch.num_columns
        for column in batch.columns
    )


def _weight(array: Any) -> int:
    """About how many characters the values have, found without spelling them out."""
    import pyarrow
    from pyarrow import compute

    if isinstance(array, pyarrow.StructArray):
        return sum(map(_weight, array.flatten()))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):
        items = array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]
        return 4 * len(items) + _weight(items)
    if isinstance(array, pyarrow.FixedSizeListArray):
        return _weight(array.flatten())
    if isinstance(array, pyarrow.StringArray | pyarrow.LargeStringArray):
        return int(compute.sum(compute.utf8_length(array)).as_py() or 0)
    if isinstance(array, pyarrow.DictionaryArray) and re.search("string|binary", str(array.type)):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(lengths).as_py() or 0)
    return int(array.nbytes)


def _cells(column: Any) -> list[Any]:
    try:
        return [_plain(value) for value in column.to_pylist()]
    except (ValueError, OverflowError):
        return [_plain(_exotic(scalar)) for scalar in column]


def _exotic(scalar: Any) -> Any:
    """The value, with text for a time that Python cannot hold, such as one in nanoseconds."""
    import pyarrow

    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pyarrow.StructScalar):
            return {name: _exotic(scalar[name]) for name in scalar}
        if isinstance(scalar, pyarrow.ListScalar):
            return [_exotic(item) for item in scalar.values]
        return scalar.cast(pyarrow.string()).as_py()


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

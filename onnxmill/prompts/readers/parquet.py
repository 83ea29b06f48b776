"""Parquet, a few rows at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from onnxmill.prompts.readers.arrow_rows import BATCH_ROWS, REMEDY, named_rows, refusing_damage
from onnxmill.prompts.readers.columns import WantedColumns
from onnxmill.prompts.readers.raw_row import RawRow, check_expansion

_BATCH_BYTES = 32 * 2**20


def read_parquet(stream: IO[bytes], wanted: WantedColumns, names_classes: bool) -> Iterator[RawRow]:
    import pyarrow.parquet

    # The format keeps its index at the end, so it cannot be read as it arrives.
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        size = copy.tell()
        with refusing_damage("Parquet"):
            schema = pyarrow.parquet.read_schema(copy)
            yield from named_rows(schema, _batches(copy, size), size, wanted, names_classes)


def _batches(copy: IO[bytes], file_bytes: int) -> Iterator[Any]:
    """Batches that are sized, or refused, by what the file's index says of each row group."""
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(copy)
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        chunks = [group.column(at) for at in range(group.num_columns)]
        list_items = [chunk.num_values - group.num_rows for chunk in chunks]
        size = sum(chunk.total_uncompressed_size for chunk in chunks) + 8 * sum(list_items)
        check_expansion(size, file_bytes, REMEDY)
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
        rows = min(max(_BATCH_BYTES // max(size, 1), 1), BATCH_ROWS)
        yield from file.iter_batches(rows, row_groups=[index], use_threads=False)

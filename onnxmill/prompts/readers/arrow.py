"""Arrow's two formats: the stream that `datasets` writes, and the file, also called Feather."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from onnxmill.prompts.readers.arrow_rows import BATCH_ROWS, REMEDY, named_rows, refusing_damage
from onnxmill.prompts.readers.columns import WantedColumns
from onnxmill.prompts.readers.raw_row import RawRow, check_expansion

ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"


def read_arrow(stream: IO[bytes], wanted: WantedColumns) -> Iterator[RawRow]:
    import pyarrow

    # One batch may be the whole file. Mapped from a copy, it need not fit in memory.
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        with refusing_damage("Arrow"), pyarrow.memory_map(copy.name) as mapped:
            if mapped.read_at(len(ARROW_FILE), 0) == ARROW_FILE:
                reader = pyarrow.ipc.open_file(mapped)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pyarrow.ipc.open_stream(mapped)
            size = mapped.size()
            pieces = _pieces(batches, size)
            yield from named_rows(reader.schema, pieces, size, wanted, names_classes=True)


def _pieces(batches: Iterable[Any], file_bytes: int) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # Arrow otherwise trusts a file's offsets
        check_expansion(max(batch.nbytes, len(batch)), file_bytes, REMEDY)
        for start in range(0, len(batch), BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)

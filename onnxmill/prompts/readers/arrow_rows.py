"""Arrow's batches as rows, whether they come from Parquet or from an Arrow file."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.chats import as_chat
from onnxmill.prompts.readers.class_labels import class_names, named_type, with_class_names
from onnxmill.prompts.readers.columns import PROMPT_COLUMNS, WantedColumns, distinct
from onnxmill.prompts.readers.raw_row import (
    EXCEL_DIGITS,
    MAX_ROW_CHARACTERS,
    ArrowRow,
    DateText,
    DateTimeText,
    FormattedNumber,
    RawRow,
    check_blank_rows,
    check_expansion,
    too_long,
)

BATCH_ROWS = 64
REMEDY = "Remove its longest cells, or save it as JSONL."
# A value is stored once however often it repeats, so rows of ordinary size expand at any ratio.
_ORDINARY_ROW_BYTES = 2**20
_LONG_ROWS_ALLOWANCE = 256 * 2**20


@contextmanager
def refusing_damage(format: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except MemoryError:
        raise BadInputError(f"It needs more memory than there is. {REMEDY}") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise BadInputError(f"It is damaged {format} ({error}). Write it again.") from None


def named_rows(
    schema: Any, batches: Iterator[Any], file_bytes: int, wanted: WantedColumns, names_classes: bool
) -> Iterator[RawRow]:
    import pyarrow

    names = distinct(schema.names)
    has_prompts = wanted.is_among(names)
    if not has_prompts and wanted != PROMPT_COLUMNS:
        raise wanted.refusal(names)
    types = list(map(_without_views, schema.types))
    if names_classes and (classes := class_names(schema)):
        batches = (with_class_names(batch, classes) for batch in batches)
        types = [named_type(kind) if at in classes else kind for at, kind in enumerate(types)]
    schema = pyarrow.schema(zip(names, types, strict=True))
    decimals = [field for field in schema if pyarrow.types.is_decimal(field.type)]
    blank = 0
    for number, (batch, at, cells) in enumerate(_cell_lists(batches, file_bytes), start=1):
        if cells is None:
            yield too_long(f"row {number}")
        elif all(cell is None for cell in cells):
            check_blank_rows(blank := blank + 1, number)
        elif has_prompts := has_prompts or any(map(as_chat, cells)):
            fields = dict(zip(names, cells, strict=True))
            arrow, formatted = ArrowRow(batch, at, schema), _as_numbers(fields, decimals)
            yield RawRow(f"row {number}", fields, tabular=True, arrow=arrow, formatted=formatted)
        else:
            raise wanted.refusal(names)


def _without_views(kind: Any) -> Any:
    """Polars writes text as views. Any slice of those holds on to the whole batch's bytes."""
    import pyarrow
    from pyarrow import types

    def plain(field: Any) -> Any:
        return field.with_type(_without_views(field.type))

    if types.is_string_view(kind):
        return pyarrow.large_string()
    if types.is_binary_view(kind):
        return pyarrow.large_binary()
    if types.is_dictionary(kind):
        return pyarrow.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if types.is_struct(kind):
        return pyarrow.struct(map(plain, kind))
    if types.is_large_list(kind):
        return pyarrow.large_list(plain(kind.value_field))
    if types.is_fixed_size_list(kind):
        return pyarrow.list_(plain(kind.value_field), kind.list_size)
    return pyarrow.list_(plain(kind.value_field)) if types.is_list(kind) else kind


def _as_numbers(fields: dict[str, Any], decimals: list[Any]) -> dict[str, FormattedNumber]:
    """The decimals that a workbook can hold exactly."""
    return {
        column.name: (float(text), f"{0:.{max(0, column.type.scale)}f}")
        for column in decimals
        if (text := fields[column.name])
        and Decimal(f"{float(text):.{EXCEL_DIGITS}g}") == Decimal(text)
    }


def _cell_lists(
    batches: Iterator[Any], file_bytes: int
) -> Iterator[tuple[Any, int, Sequence[Any] | None]]:
    """Each row's batch, its index there, and its cells unless it is too long."""
    long_bytes = 0
    for batch in batches:
        if _is_light(batch):
            for at, cells in enumerate(zip(*map(_cells, batch.columns), strict=True)):
                yield batch, at, cells
            continue
        for at in range(len(batch)):
            columns = batch.slice(at, 1).columns
            weight = sum(map(_weight, columns))
            long_bytes += max(0, weight - _ORDINARY_ROW_BYTES)
            check_expansion(long_bytes - _LONG_ROWS_ALLOWANCE, file_bytes, REMEDY)
            fits = weight <= MAX_ROW_CHARACTERS
            yield batch, at, [_cells(column)[0] for column in columns] if fits else None


def _is_light(batch: Any) -> bool:
    """Most batches show by their bytes alone that no row is long."""
    return all(
        (_weight(column) if re.search("dictionary<|_view", str(column.type)) else column.nbytes)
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
    if isinstance(array, pyarrow.StringViewArray | pyarrow.BinaryViewArray):
        return int(compute.sum(_lengths(array)).as_py() or 0)
    if isinstance(array, pyarrow.DictionaryArray) and re.search("string|binary", str(array.type)):
        return int(compute.sum(_lengths(array.dictionary).take(array.indices)).as_py() or 0)
    return int(array.nbytes)


def _lengths(texts: Any) -> Any:
    import numpy
    import pyarrow
    from pyarrow import compute

    if not isinstance(texts, pyarrow.StringViewArray | pyarrow.BinaryViewArray):
        return compute.binary_length(texts)
    # Arrow has no function for these. A view is four numbers, of which the first is its length.
    views = numpy.frombuffer(texts.buffers()[1] or b"", "int32", 4 * len(texts), 16 * texts.offset)
    return pyarrow.array(views[::4], mask=texts.is_null().to_numpy(zero_copy_only=False))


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
    if isinstance(value, datetime):
        return str(value) if value.tzinfo else DateTimeText(value)
    return DateText(value) if isinstance(value, date) else str(value)

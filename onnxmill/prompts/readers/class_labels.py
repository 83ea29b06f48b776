"""The `datasets` library stores a `ClassLabel` as a number, and its names in the file's schema."""

import json
from contextlib import suppress
from typing import Any


def class_names(schema: Any) -> dict[int, list[str]]:
    """By column index, for each column of labels or of lists of them."""
    features = {}
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    found = (_names(features.get(field.name), field.type) for field in schema)
    return {at: names for at, names in enumerate(found) if names}


def _names(feature: Any, kind: Any) -> list[str] | None:
    from pyarrow import types

    match feature:
        case {"_type": "ClassLabel", "names": [*names]} if types.is_integer(kind):
            return list(map(str, names))
        case {"feature": item} | [item] if types.is_list(kind) or types.is_large_list(kind):
            return _names(item, kind.value_type)
    return None


def named_type(kind: Any) -> Any:
    import pyarrow

    is_label = pyarrow.types.is_integer(kind)
    return pyarrow.string() if is_label else pyarrow.list_(named_type(kind.value_type))


def with_class_names(batch: Any, classes: dict[int, list[str]]) -> Any:
    for at, names in classes.items():
        batch = batch.set_column(at, batch.schema.names[at], _named(batch.column(at), names))
    return batch


def _named(numbers: Any, names: list[str]) -> Any:
    import pyarrow

    def name(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(name, cell))
        if cell is None or cell < 0:  # -1 is how a test split says that it has no labels
            return None
        return names[cell] if cell < len(names) else str(cell)

    return pyarrow.array(map(name, numbers.to_pylist()), named_type(numbers.type))

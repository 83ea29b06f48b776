"""The one type that holds all of a column's cells, from those cells or from a JSON schema."""

import json
from functools import lru_cache, reduce
from typing import Any, cast

from onnxmill.batch.job import ColumnType
from onnxmill.prompts.readers.raw_row import DateText, DateTimeText

_SCHEMA_TYPES: dict[str, ColumnType] = {
    "null": "empty",
    "boolean": "bool",
    "integer": "int",
    "number": "float",
    "string": "text",
}
_MOST_REFERENCES = 4
_LIST = "list of "


def type_of(cell: Any) -> ColumnType:
    match cell:
        case None:
            return "empty"
        case bool():
            return "bool"
        case int() if abs(cell) < 2**63:
            return "int"
        case float():
            return "float"
        case DateText():
            return "date"
        case DateTimeText():
            return "datetime"
    return "text"


def type_of_field(value: Any) -> ColumnType:
    """As `type_of`, but a list of plain values in an answer stays a list."""
    if not isinstance(value, list) or any(isinstance(item, list | dict) for item in value):
        return type_of(value)
    return _list_of(reduce(widened, map(type_of, value), "empty"))


def item_type(kind: ColumnType) -> ColumnType | None:
    return cast(ColumnType, kind.removeprefix(_LIST)) if kind.startswith(_LIST) else None


def widened(one: ColumnType, other: ColumnType) -> ColumnType:
    if other in (one, "empty"):
        return one
    if one == "empty":
        return other
    if (items := item_type(one)) and (others := item_type(other)):
        return _list_of(widened(items, others))
    if {one, other} == {"date", "datetime"}:
        return "datetime"
    return "float" if {one, other} == {"int", "float"} else "text"


def _list_of(kind: ColumnType) -> ColumnType:
    return cast(ColumnType, f"{_LIST}{kind}")


@lru_cache(maxsize=64)
def schema_fields(schema_text: str) -> dict[str, ColumnType]:
    """The top-level fields of a JSON schema. Where it leaves a type open, the answers settle it."""
    root = json.loads(schema_text)
    fields: dict[str, ColumnType] = {}
    for schema in _alternatives(root, root):
        if isinstance(properties := schema.get("properties"), dict):
            for name, field in properties.items():
                fields[name] = widened(fields.get(name, "empty"), _declared(field, root))
    return fields


def _declared(schema: Any, root: Any, within_list: bool = False) -> ColumnType:
    kind: ColumnType = "empty"
    for each in _alternatives(schema, root):
        named = each.get("type", [])
        for name in named if isinstance(named, list) else [named]:
            if name == "array" and not within_list:
                kind = widened(kind, _list_of(_declared(each.get("items"), root, within_list=True)))
            else:
                kind = widened(kind, _SCHEMA_TYPES.get(str(name), "empty"))
    return kind


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema and those that it leads to, as pydantic writes an optional field or an enum."""
    found: dict[int, dict[str, Any]] = {}
    level = [schema]
    for _ in range(_MOST_REFERENCES):
        fresh = {id(each): each for each in level if isinstance(each, dict)}
        found |= fresh
        level = [inner for each in fresh.values() for inner in _leads_to(each, root)]
    return list(found.values())


def _leads_to(schema: dict[str, Any], root: Any) -> list[Any]:
    lists = (schema.get(key) for key in ("anyOf", "oneOf", "allOf"))
    inner = [each for listed in lists if isinstance(listed, list) for each in listed]
    if str(reference := schema.get("$ref")).startswith("#/"):
        for step in str(reference).split("/")[1:]:
            root = root.get(step) if isinstance(root, dict) else None
        inner.append(root)
    return inner

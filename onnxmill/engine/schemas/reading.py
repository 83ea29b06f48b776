"""What a JSON schema says about its values, as far as a glance can prove."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]
# Whether llguidance can begin an answer to a small schema.
Probe: TypeAlias = Callable[[Schema], bool]

# These constrain nothing.
NOTES = frozenset(
    {
        *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
        *("$comment", "$defs", "definitions", "$id", "$anchor", "discriminator"),
        *("contentMediaType", "contentEncoding", "contentSchema"),
    }
)
_MOST_LISTED_INTEGERS = 400
_ANYTHING: Schema = {}
_NOTHING: Schema = {"enum": []}
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class UnenforceableError(Exception):
    """Its text completes "The schema cannot be enforced: ...", and gives the remedy."""


class Distinction(NamedTuple):
    """What an object must do so as not to fit another schema too."""

    tags: frozenset[str] = frozenset()  # state these properties
    closed: bool = False  # have only the properties that its own schema lists


def identity(value: object) -> object:
    """The same for values that JSON Schema holds equal, such as 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(one)) for key, one in value.items())
    if isinstance(value, list):
        return (list, *map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def objects_in(node: object) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from objects_in(child)


class SchemaReader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._constants: dict[int, frozenset[object] | None] = {}  # by the id of a part of the root

    def target(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        node: Any = self._root if start == "#" else None
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            node = None
        if node is None:
            raise UnenforceableError(f"`$ref` {reference[:80]!r} names no part of it. Correct that")
        return node

    def resolved(self, node: Any) -> Schema:
        """What a bare reference stands for."""
        if not isinstance(node, dict):
            return _ANYTHING if node else _NOTHING
        return self.resolved(self.target(node["$ref"])) if node.keys() - NOTES == {"$ref"} else node

    def members(self, union: list[Any]) -> Iterator[Schema]:
        """With the members of unions inside it."""
        for member in map(self.resolved, union):
            if (keys := member.keys() - NOTES) in ({"oneOf"}, {"anyOf"}):
                yield from self.members(member[keys.pop()])
            else:
                yield member

    def values(self, node: Any) -> list[Any] | None:
        """Some list that has every valid value, if they are few."""
        node = self.resolved(node)
        if "const" in node or "enum" in node:
            return [node["const"]] if "const" in node else list(node["enum"])
        if node.get("type") == "boolean":
            return [True, False]
        low = node.get("minimum", node.get("exclusiveMinimum"))
        high = node.get("maximum", node.get("exclusiveMaximum"))
        if node.get("type") == "integer" and None not in (low, high):
            few = high - low <= _MOST_LISTED_INTEGERS
            return list(range(int(low), int(high) + 1)) if few else None
        return None

    def distinction(self, own: Schema, other: Schema) -> Distinction | None:
        """How a value of one schema can be sure to break the other. None if there is no way."""
        if self._share_no_value(own, other):
            return Distinction()
        if own.get("type") != "object":
            return None
        ours, theirs = own.get("properties", {}), other.get("properties", {})
        if tags := [k for k in ours if k in theirs and self._share_no_constant(ours[k], theirs[k])]:
            return Distinction(frozenset(tags))
        lacked = set(other.get("required", ())) - {*ours, *own.get("required", ())}
        return Distinction(closed=True) if lacked and "patternProperties" not in own else None

    def _share_no_value(self, one: Schema, other: Schema) -> bool:
        types, others = self.types(one), self.types(other)
        return bool(types and others and not types & others) or self._share_no_constant(one, other)

    def _share_no_constant(self, one: Any, other: Any) -> bool:
        values, others = self._constants_of(one), self._constants_of(other)
        return values is not None and others is not None and values.isdisjoint(others)

    def _constants_of(self, node: Any) -> frozenset[object] | None:
        if id(node) not in self._constants:
            values = self.values(node)
            self._constants[id(node)] = None if values is None else frozenset(map(identity, values))
        return self._constants[id(node)]

    def types(self, node: Schema) -> set[str]:
        """Empty if it does not say."""
        stated = node.get("type") or [
            _TYPE_NAMES.get(type(value), "number") for value in self.values(node) or ()
        ]
        names = [stated] if isinstance(stated, str) else stated
        return {"number" if name == "integer" else name for name in names}

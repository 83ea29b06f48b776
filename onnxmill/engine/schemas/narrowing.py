"""Rewrites a JSON schema into one that llguidance can enforce, and that allows nothing more."""

import logging
import math
from itertools import combinations, islice, permutations
from typing import Any

from onnxmill.engine.schemas.reading import (
    NOTES,
    Distinction,
    Probe,
    Schema,
    SchemaReader,
    UnenforceableError,
    identity,
)
from onnxmill.engine.schemas.strings import (
    DECIMAL_LOOKAHEAD,
    FORMAT_PATTERNS,
    KNOWN_FORMATS,
    bounded_forms,
)

_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_A_LIST = ("allOf", "prefixItems", "items")
_HOLD_A_MAP = ("properties", "patternProperties")
_UNSUPPORTED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_MOST_MEMBERS = 256
_MOST_LISTED_SETS = 400

logger = logging.getLogger(__name__)


class Narrowing:
    def __init__(self, root: Schema, probe: Probe) -> None:
        self._root = root
        self._reader = SchemaReader(root)
        self._probe = probe
        self._definitions: Schema = {}
        self._names: dict[tuple[int, Distinction], str] = {}

    def narrowed(self) -> Schema:
        return {**self._narrow(self._root, "#"), "$defs": self._definitions}

    def _narrow(self, given: Any, at: str) -> Any:
        if not isinstance(given, dict):
            return given
        node = {key: value for key, value in given.items() if key not in NOTES}
        if keyword := next((keyword for keyword in _UNSUPPORTED if keyword in node), None):
            raise _refusal(keyword, at, "is not supported. Remove it")
        if node.pop("uniqueItems", False):
            self._without_repeats(node, at)
        if "propertyNames" in node:
            self._with_key_rules(node, at)
        _with_fixed_count(node)
        self._narrow_parts(node, at)
        self._with_plain_string_rules(node, at)
        return node

    def _narrow_parts(self, node: Schema, at: str) -> None:
        for key, part in list(node.items()):
            here = f"{at}/{key}"
            if key in _HOLD_A_LIST and isinstance(part, list):
                node[key] = [self._narrow(one, f"{here}/{i}") for i, one in enumerate(part)]
            elif key in _HOLD_ONE:
                node[key] = self._narrow(part, here)
            elif key in _HOLD_A_MAP:
                node[key] = {name: self._narrow(part[name], f"{here}/{name}") for name in part}
            elif key == "anyOf":
                node[key] = self._enforceable_members(part, here)
            elif key == "$ref":
                node |= self._reference(self._reader.target(part), Distinction(), part)
        if "oneOf" in node:
            _add(node, "anyOf", self._distinct_members(node.pop("oneOf"), at))

    def _reference(self, target: Any, distinction: Distinction, at: str) -> Schema:
        """Each target is narrowed once, so recursive schemas stay finite."""
        key = (id(target), distinction)
        if key not in self._names:
            name = self._names[key] = str(len(self._definitions))
            self._definitions[name] = False
            if distinction.tags:
                required = {*target.get("required", ()), *distinction.tags}
                target = target | {"required": sorted(required)}
            if distinction.closed:
                target = target | {"additionalProperties": False}
            try:
                self._definitions[name] = self._narrow(target, at)
            except UnenforceableError:
                del self._names[key]
                raise
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _enforceable_members(self, union: list[Any], at: str) -> list[Any]:
        """Such as the number of a Decimal, without its text. Null alone would be no answer."""
        kept, failure = [], None
        for index, member in enumerate(union):
            try:
                kept.append(self._narrow(member, f"{at}/{index}"))
            except UnenforceableError as error:
                failure = error
        if failure and all(member == {"type": "null"} for member in kept):
            raise failure
        return kept

    def _distinct_members(self, union: list[Any], at: str) -> list[Schema]:
        """Each is held to what tells it from all others, so a value fits exactly one."""
        members = list(islice(self._reader.members(union), _MOST_MEMBERS + 1))
        if len(members) > _MOST_MEMBERS:
            raise _refusal("oneOf", at, f"has over {_MOST_MEMBERS} members. Use `anyOf`")
        kept = []
        for index, member in enumerate(members):
            others = members[:index] + members[index + 1 :]
            needs = [d for other in others if (d := self._reader.distinction(member, other))]
            if len(needs) == len(others):
                tags = frozenset(tag for need in needs for tag in need.tags)
                distinction = Distinction(tags, any(need.closed for need in needs))
                kept.append(self._reference(member, distinction, f"{at}/oneOf/{index}"))
        if not kept:
            raise _refusal("oneOf", at, "has members that one value could fit at once. Use `anyOf`")
        return kept

    def _without_repeats(self, node: Schema, at: str) -> None:
        """A grammar cannot compare items, so it lists the possible sets, or allows one item."""
        least, most = node.get("minItems", 0), node.get("maxItems", math.inf)
        listed = None if "prefixItems" in node else self._reader.values(node.get("items", {}))
        if listed is not None and len(listed) <= _MOST_LISTED_SETS:
            values = self._valid_values(node["items"])
            most = min(most, len(values))
            sets = _sets(values, least, most)
            del node["items"]
            _add(node, "enum", sets)
            if sets and len(sets[-1]) < most:
                _warn_of_set(at, len(sets[-1]))
        elif least > 1 or "items" not in node:
            raise _refusal(
                "uniqueItems", at, "needs an array whose items are an `enum`. Use a plain list"
            )
        elif most > 1:
            node["maxItems"] = 1
            _warn_of_set(at, 1)

    def _valid_values(self, node: Any) -> list[Any]:
        """Those of a schema that has few, each once."""
        rules = {k: rule for k, rule in self._reader.resolved(node).items() if k != "enum"}
        distinct = {identity(one): one for one in self._reader.values(node) or ()}
        return [one for one in distinct.values() if self._probe(rules | {"const": one})]

    def _with_key_rules(self, node: Schema, at: str) -> None:
        """`propertyNames` becomes listed properties, or a pattern."""
        keys = self._reader.resolved(node.pop("propertyNames"))
        listed, patterns = node.get("properties", {}), node.pop("patternProperties", {})
        value = node.get("additionalProperties", {})
        rules = keys | {"type": "string"}

        def fits(name: object) -> bool:
            return self._probe(rules | {"const": name})

        required = node.get("required", [])
        if not all(map(fits, required)) or len(patterns) + bool(listed or required) > 1:
            raise _refusal(
                "propertyNames", at, "conflicts with the other rules for keys. Remove it"
            )
        node["properties"] = {name: listed[name] if fits(name) else False for name in listed}
        node["properties"] |= {name: value for name in required if name not in listed}
        node["additionalProperties"] = False
        if self._reader.values(rules) is not None and not patterns:
            if not (names := self._valid_values(rules)):
                logger.warning(
                    "The schema's object at %s stays empty: JSON's keys are text, and its "
                    "`propertyNames` allows none. Use an enum of strings.",
                    at,
                )
            node["properties"] |= {name: value for name in names if name not in listed}
        else:
            [(pattern, value)] = patterns.items() or [(None, value)]
            node["patternProperties"] = {self._key_pattern(keys, pattern, at): value}

    def _key_pattern(self, keys: Schema, pattern: str | None, at: str) -> str:
        stated = [pattern, keys.get("pattern"), FORMAT_PATTERNS.get(keys.get("format", ""))]
        first, *others = dict.fromkeys([one for one in stated if one] or ["^.*$"])
        understood = keys.keys() <= NOTES | {"type", "pattern", "format", "minLength", "maxLength"}
        shortest, longest = keys.get("minLength", 0), keys.get("maxLength")
        outside = [{"maxLength": shortest - 1}] if shortest else []
        outside += [] if longest is None else [{"minLength": longest + 1}]
        if understood and not others:
            for form in bounded_forms(first, shortest, longest) if outside else [first]:
                text = {"type": "string", "pattern": form}
                if self._probe(text) and not any(self._probe(text | bound) for bound in outside):
                    return form
        raise _refusal("propertyNames", at, "is too intricate. Give it one `enum` or one `pattern`")

    def _with_plain_string_rules(self, node: Schema, at: str) -> None:
        if (pattern := node.get("pattern", "")).startswith(DECIMAL_LOOKAHEAD):
            node["pattern"] = pattern.replace(DECIMAL_LOOKAHEAD, "^", 1)
            _add(node, "pattern", "[0-9]")
        for one in filter(None, [node.get("pattern"), *node.get("patternProperties", ())]):
            if not self._probe({"type": "string", "pattern": one}):
                problem = "needs a regular expression with no lookaround, backreference or `\\b`"
                raise _refusal("pattern", at, f"{problem}, which some text matches. Rewrite it")
        if "format" in node and node["format"] not in KNOWN_FORMATS:
            # To JSON Schema, a format that is not in this table is only a note.
            name = node.pop("format")
            if name in FORMAT_PATTERNS:
                _add(node, "pattern", FORMAT_PATTERNS[name])


def _with_fixed_count(node: Schema) -> None:
    """llguidance cannot count optional properties, so the first few are required or allowed."""
    properties, required = node.get("properties", {}), node.get("required", [])
    optional = [
        name for name in properties if name not in required and properties[name] is not False
    ]
    if not optional or not node.keys() & {"minProperties", "maxProperties"}:
        return
    names = required + optional
    least, most = max(node.get("minProperties", 0), len(required)), node.get("maxProperties")
    if least <= len(names[:most]) and "patternProperties" not in node:
        unlisted = node.get("additionalProperties", {})
        node["properties"] = {name: properties[name] for name in properties if name in names[:most]}
        node["properties"] |= {name: unlisted for name in required if name not in properties}
        node |= {"required": names[:least], "additionalProperties": False, "minProperties": 0}
        node.pop("maxProperties", None)


def _sets(values: list[Any], least: int, most: int) -> list[list[Any]]:
    """In every order if those are few. Otherwise in the values' order, and the smallest first."""
    for arrange in (permutations, combinations):
        every = (list(one) for size in range(least, most + 1) for one in arrange(values, size))
        sets = list(islice(every, _MOST_LISTED_SETS + len(values)))
        if next(every, None) is None:
            break
    return sets


def _warn_of_set(at: str, most: int) -> None:
    logger.warning(
        "The schema's set at %s is held to a size of %d. A list can hold more.", at, most
    )


def _add(node: Schema, keyword: str, value: object) -> None:
    """Beside any rule of that name that the node has."""
    if keyword in node:
        node["allOf"] = [*node.get("allOf", ()), {keyword: value}]
    else:
        node[keyword] = value


def _refusal(keyword: str, at: str, problem: str) -> UnenforceableError:
    return UnenforceableError(f"`{keyword}` at {at[-120:]} {problem}")

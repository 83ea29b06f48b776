"""Schemas that llguidance compiles, only to fail in the middle of an answer."""

from itertools import groupby

from onnxmill.engine.schemas.reading import Probe, Schema, UnenforceableError, objects_in

# Its parser follows 2,000 possibilities at once, and each property that may come next takes four.
_MOST_OPTIONAL_IN_A_ROW = 490


def remove_dead_ends(schema: Schema, probe: Probe) -> None:
    """In place."""
    for node in list(objects_in(schema)):
        if isinstance(node.get("properties"), dict):
            _check_optional_properties(node)
        if isinstance(node.get("patternProperties"), dict):
            _close_spent_patterns(node, probe)


def _check_optional_properties(node: Schema) -> None:
    if len(node["properties"]) > _MOST_OPTIONAL_IN_A_ROW:
        runs = groupby(node["properties"], set(node.get("required", ())).__contains__)
        if any(not required and len(list(run)) > _MOST_OPTIONAL_IN_A_ROW for required, run in runs):
            raise UnenforceableError(
                f"an object has over {_MOST_OPTIONAL_IN_A_ROW} optional keys in a row. Split it"
            )


def _close_spent_patterns(node: Schema, probe: Probe) -> None:
    """It writes a comma for one more key of a pattern, even if all such keys are listed ones."""
    names = dict.fromkeys([*node.get("properties", ()), *node.get("required", ())], False)
    for pattern, value in list(node["patternProperties"].items()):
        text = {"type": "string", "pattern": pattern}
        one_key = {"type": "object", "minProperties": 1, "additionalProperties": False}
        one_key |= {"patternProperties": {pattern: {}}, "properties": names}
        if names and probe(text) and not probe(one_key):
            del node["patternProperties"][pattern]
            properties = node.setdefault("properties", {})
            for name in names:
                if probe(text | {"const": name}):
                    properties[name] = {"allOf": [properties.get(name, {}), value]}

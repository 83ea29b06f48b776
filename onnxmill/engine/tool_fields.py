"""A request's `tools` and `tool_choice`, and the calls in its earlier turns."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from onnxmill.engine.json_fields import json_text, parsed
from onnxmill.errors import brief, invalid
from onnxmill.system.versioned import Frozen

MAX_TOOLS = 128

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_TOOL = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
_CALL = '{"id": ..., "function": {"name": ..., "arguments": ...}}'


class CalledFunction(Frozen):
    name: str
    arguments: str  # a JSON object


class EarlierCall(Frozen):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def take_tools(fields: dict[str, Any]) -> dict[str, Any]:
    """The request's own fields. A model that may call no tool is shown none."""
    given = parsed(fields.pop("tools", []))
    if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
        raise invalid("tools", f"must be a list of up to {MAX_TOOLS} tools, each {_TOOL}")
    tools = [_tool(one, number) for number, one in enumerate(given)]
    names = Counter(tool["function"]["name"] for tool in tools)
    if twice := next((name for name in names if names[name] > 1), None):
        raise invalid("tools", f"has {brief(twice)} twice. Rename one")
    choice = fields.pop("tool_choice", "auto")
    if choice == "none" or (choice == "auto" and not tools):
        fields.pop("parallel_tool_calls", None)
        return {}
    if not tools:
        raise invalid("tool_choice", "asks for a call, but there are no `tools`")
    taken = {"tools": json_text(tools, "tools", "a list")}
    match choice:
        case "auto" | "required":
            return taken | {"requires_call": choice == "required"}
        case {"type": "function", "function": {"name": str(name)}} if name in names:
            return taken | {"requires_call": True, "named_function": name}
        case {"type": "function", "function": {"name": name}}:
            listed = ", ".join(names)[:200]
            raise invalid("tool_choice", f"names {brief(name)}, but the tools are {listed}")
    raise invalid(
        "tool_choice",
        'must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}',
    )


def function_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def argument_schemas(tools: str) -> dict[str, dict[str, Any]]:
    """By the function's name."""
    functions = (tool["function"] for tool in json.loads(tools))
    return {one["name"]: _as_object(one.get("parameters")) for one in functions}


def has_strict_tool(tools: str) -> bool:
    return any(tool["function"].get("strict") is True for tool in json.loads(tools))


def read_earlier_calls(calls: object, param: str) -> tuple[EarlierCall, ...]:
    if not isinstance(calls, list | tuple):
        raise invalid(param, f"has `tool_calls` that are not a list, each {_CALL}")
    return tuple(_earlier_call(call, number, param) for number, call in enumerate(calls))


def _tool(given: Any, number: int) -> dict[str, Any]:
    if isinstance(given, Mapping) and "name" in given:  # as data sets list them
        function = {key: value for key, value in given.items() if key != "type"}
        given = {"type": "function", "function": function}
    match given:
        case {"type": "function", "function": {"name": str(name), **rest}}:
            if not _NAME.fullmatch(name):
                raise invalid("tools", f"has the name {brief(name)}. Use letters, digits, _ and -")
            if "input_schema" in rest:
                raise invalid("tools", f"has `input_schema` for {name}. Call it `parameters`")
            schema = rest.get("parameters") or {}
            if not isinstance(schema, dict) or schema.get("type", "object") != "object":
                raise invalid("tools", f"needs the schema of an object as {name}'s `parameters`")
            return dict(given)
    raise invalid("tools", f"must hold only {_TOOL}, and item {number} is not that")


def _as_object(schema: dict[str, Any] | None) -> dict[str, Any]:
    if not schema:
        return {"type": "object", "additionalProperties": False}
    return schema if "$ref" in schema else {"type": "object"} | schema


def _earlier_call(call: object, number: int, param: str) -> EarlierCall:
    if isinstance(call, BaseModel):  # such as the `openai` client's
        call = call.model_dump()
    match call:
        case {"function": {"name": str(name), **function}, **rest} if _NAME.fullmatch(name):
            arguments = parsed(function.get("arguments") or {})
            if not isinstance(arguments, dict):
                raise invalid(param, f"calls {name} with `arguments` that are not a JSON object")
            called = CalledFunction(name=name, arguments=json_text(arguments, param, "a call"))
            return EarlierCall(id=ascii(str(rest.get("id") or number))[1:-1], function=called)
    raise invalid(param, f"has `tool_calls` whose item {number} is not {_CALL}")

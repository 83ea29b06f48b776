"""The fields that steer a chat's template, and those that cannot go with them."""

from collections.abc import Mapping
from typing import Any, get_args

from jinja2.defaults import DEFAULT_NAMESPACE

from onnxmill.config.chat import CHAT_SWITCHES, ChatSettings, Effort
from onnxmill.engine.json_fields import json_text, parsed
from onnxmill.engine.tool_fields import take_tools
from onnxmill.errors import RequestError, brief, invalid

_OWN_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_RESERVED = ("chat_template", "tokenize", "raise_exception", "strftime_now", *DEFAULT_NAMESPACE)


def take_chat_fields(fields: dict[str, Any], chat: bool) -> dict[str, Any]:
    taken, usual = take_tools(fields), ChatSettings.model_fields
    for name in CHAT_SWITCHES:
        if name in fields:
            taken[name] = fields.pop(name)
    if variables := parsed(fields.pop("chat_template_kwargs", None)):
        taken["chat_template_kwargs"] = _variables_text(variables)
    if (effort := fields.pop("reasoning_effort", None)) not in (None, *get_args(Effort)):
        raise invalid("reasoning_effort", f"must be one of {', '.join(get_args(Effort))}")
    if effort == "none":
        taken["thinking"] = False
    elif effort:
        taken["reasoning_effort"] = effort
    asked = (name for name in taken if name not in usual or taken[name] != usual[name].default)
    if not chat and (first := next(asked, None)):
        raise invalid(first, "needs a chat, not a raw `prompt`")
    if taken.get("continue_final_message") is True:
        taken.setdefault("add_generation_prompt", False)
    return taken


def check_chat_fields(request: Mapping[str, Any]) -> None:
    continues, tools = request["continue_final_message"], request["tools"]
    clashes = {
        ("add_generation_prompt", "continue_final_message"): (
            continues and request["add_generation_prompt"]
        ),
        # A grammar would start its JSON afresh, in the middle of the prefilled text.
        ("response_format", "continue_final_message"): continues and request["json_schema"],
        ("tool_choice", "continue_final_message"): continues and request["requires_call"],
        ("tools", "labels"): tools and request["labels"],
        ("tools", "num_beams"): tools and request["num_beams"] > 1,
        ("tools", "ignore_eos"): tools and request["ignore_eos"],
    }
    for (one, other), clash in clashes.items():
        if clash:
            message = f"`{one}` cannot go with `{other}`. Remove one of them."
            raise RequestError(message, "unsupported_parameter", one)


def _variables_text(variables: object) -> str:
    param = "chat_template_kwargs"
    if not isinstance(variables, dict) or not all(isinstance(name, str) for name in variables):
        raise invalid(param, 'must be a JSON object, such as {"enable_thinking": false}')
    for name in variables:
        if name in _OWN_FIELDS:
            raise invalid(param, f"cannot set `{name}`. Give it as a field of the request")
        if name in _RESERVED or name.startswith("_") or name.endswith("_token"):
            raise invalid(param, f"cannot set {brief(name)}, which is the model's own. Remove it")
    return json_text(variables, param, "an object")

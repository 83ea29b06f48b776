"""Puts a request in the terms of one chat template, and refuses what that template cannot do."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Self

from onnxmill.engine.chat.call_forms import CallForm, as_json, call_form_of
from onnxmill.engine.chat.layout import Layout
from onnxmill.engine.chat.reasoning_forms import ReasoningForm, reasoning_form_of
from onnxmill.engine.request import Request, RequestError
from onnxmill.source.chat_disguise import Disguise
from onnxmill.source.chat_input import Chat
from onnxmill.source.chat_template import ChatTemplate

# What templates call the variable that turns thinking on, and their list of tools.
_SWITCHES = ("enable_thinking", "thinking")
_TOOL_LISTS = ("xml_tools", "available_tools")

_NO_TOOLS = "has no place for tools, their calls or their results"
_TOOL_MODELS = "Remove them, or use a model such as qwen3-4b, smollm3-3b or llama3.2-3b"

_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "zanzibar", "arguments": {}}}


class Prompt(NamedTuple):
    chat: Chat
    text: str
    layout: Layout


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._calls = call_form_of(template.source)

    @classmethod
    def of(cls, template: ChatTemplate | None) -> Self:
        if template is None:
            raise RequestError(
                "This model has no chat template, so it takes no `messages`, system message, "
                "tools or thinking. Send a `prompt`, or use an instruction-tuned model.",
                "no_chat_template",
                "messages",
            )
        return cls(template)

    def prompt(self, request: Request, now: datetime) -> Prompt:
        chat = self._chat(request)
        text = self.render(chat, now)
        if any(name not in text for name in request.functions):
            raise _unsupported("tools", "leaves tools out of the prompt", _TOOL_MODELS)
        layout = self._reasoning_layout(chat, text, now)
        if request.thinking is not None and chat.add_generation_prompt:
            self._check_thinking(chat.variables.get(self.switch or "", request.thinking), layout)
        # A beam ends at a stop string wherever that stands.
        if not request.separate_reasoning or (request.num_beams > 1 and request.stop):
            layout = Layout()
        return Prompt(chat, text, replace(layout, calls=self._calls) if chat.tools else layout)

    def render(self, chat: Chat, now: datetime, disguise: Disguise | None = None) -> str:
        return self.template.render(chat, now, disguise, self._with_tools_placed)

    def require_calls(self) -> None:
        if self._calls is None:
            reads_tools = "tools" in self.template.variables
            problem = "has a form of tool calls that we cannot read" if reads_tools else _NO_TOOLS
            raise _unsupported("tools", problem, _TOOL_MODELS)

    def _chat(self, request: Request) -> Chat:
        if request.uses_tools:
            self.require_calls()
        variables: dict[str, Any] = {}
        if request.thinking is not None and self.switch:
            variables[self.switch] = request.thinking
        if request.reasoning_effort:
            if "reasoning_effort" not in self.template.variables:
                remedy = "Remove it" + (", and set `thinking`" if self.switch else "")
                raise _unsupported("reasoning_effort", "has no levels of effort", remedy)
            variables["reasoning_effort"] = request.reasoning_effort
        return Chat(
            [turn.for_template() for turn in request.messages],
            json.loads(request.tools) if request.tools else None,
            variables | json.loads(request.chat_template_kwargs or "{}"),
            request.add_generation_prompt,
            request.continue_final_message,
        )

    def _reasoning_layout(self, chat: Chat, text: str, now: datetime) -> Layout:
        form = self._reasoning
        if form is None:
            return Layout()
        opening = form.opening.strip()
        if chat.continue_final_message:
            begun = chat.messages[-1]["content"].lstrip()
            opened = begun.startswith(opening) and form.closing not in begun
            return Layout(form, reasons=True, opened=True) if opened else Layout()
        if not chat.add_generation_prompt or text.rstrip().endswith(form.closing):
            return Layout()
        if text.rstrip().endswith(opening):
            return Layout(form, reasons=True, opened=True)
        if self.switch is None:
            return Layout(form, reasons=bool(form.header_end))
        switched_off = chat.with_variables(**{self.switch: False})
        # A system message can overrule the switch, as SmolLM3's `/think` does.
        is_left_on = chat.messages[-1]["role"] == "user" and self._closes_when_off(form)
        return Layout(form, reasons=is_left_on or text != self.render(switched_off, now))

    def _closes_when_off(self, form: ReasoningForm) -> bool:
        return self._switched_off.rstrip().endswith(form.closing)

    def _check_thinking(self, wanted: object, layout: Layout) -> None:
        if not isinstance(wanted, bool) or wanted == layout.reasons:
            return
        if self.switch:  # as Granite's does
            problem = "ignores its switch for thinking beside this system message or tools"
            raise _unsupported("thinking", problem, "Remove one of them")
        if wanted:
            remedy = "Remove it, or use a model that reasons, such as qwen3-4b or smollm3-3b"
            raise _unsupported("thinking", "has no switch that turns thinking on", remedy)
        has_levels = "reasoning_effort" in self.template.variables
        remedy = "Remove it" + (", and set `reasoning_effort` to low" if has_levels else "")
        raise _unsupported("thinking", "cannot turn thinking off", remedy)

    def _with_tools_placed(self, chat: Chat) -> Chat:
        if (form := self._calls) is None:
            return chat
        turns = [self._turn_with_calls(turn, form) for turn in chat.messages]
        if chat.tools and form.tools_in_system_turn:
            if turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": ""})
            turns[0]["tools"] = as_json([tool["function"] for tool in chat.tools])
        lists = dict.fromkeys(_TOOL_LISTS, chat.tools) if chat.tools else {}
        return replace(chat, messages=turns).with_variables(**lists)

    def _turn_with_calls(self, given: Mapping[str, Any], form: CallForm) -> dict[str, Any]:
        turn = dict(given)
        if "tool_calls" in turn and not self._writes_calls:
            written = form.write(call["function"] for call in turn.pop("tool_calls"))
            turn["content"] = f"{turn['content']}\n{written}" if turn["content"] else written
        if (length := form.id_length) and "tool_calls" in turn:
            turn["tool_calls"] = [c | {"id": _sized(c["id"], length)} for c in turn["tool_calls"]]
        if length and "tool_call_id" in turn:
            turn["tool_call_id"] = _sized(turn["tool_call_id"], length)
        return turn

    @cached_property
    def switch(self) -> str | None:
        """The variable that turns thinking on and off."""

        def has_effect(name: str) -> bool:
            on, off = (self._sample(Chat([_QUESTION], None, {name: to})) for to in (True, False))
            return on != off

        return next(filter(has_effect, _SWITCHES), None)

    @cached_property
    def _reasoning(self) -> ReasoningForm | None:
        """With the template's own separator, if it shows one when thinking is off."""
        form = reasoning_form_of(self.template.source)
        if form and self._closes_when_off(form):
            return replace(form, separator=self._switched_off.rpartition(form.closing)[2])
        return form

    @cached_property
    def _switched_off(self) -> str:
        return self._sample(Chat([_QUESTION], None, {self.switch: False})) if self.switch else ""

    @cached_property
    def _writes_calls(self) -> bool:
        """Some templates drop a turn's `tool_calls`, and expect them in its text."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        return "zanzibar" in self._sample(Chat([_QUESTION, call]))

    def _sample(self, chat: Chat) -> str:
        with suppress(RequestError):
            return self.template.render(chat, datetime(2000, 1, 1))
        return ""


def _sized(id: str, length: int) -> str:
    return id if len(id) == length else hashlib.sha256(id.encode()).hexdigest()[:length]


def _unsupported(param: str, problem: str, remedy: str) -> RequestError:
    message = f"`{param}` cannot be used: this model's chat template {problem}. {remedy}."
    return RequestError(message, "unsupported_parameter", param)

"""The ways in which models write tool calls. One row serves to write, enforce and read them."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnxmill.engine.chat import call_syntax
from onnxmill.engine.schemas.reading import Schema

NAME, ARGUMENTS = "$name", "$arguments"
TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class CallForm:
    """Calls are `before`, then `each` for every call with `between` them, then `after`."""

    sign: str  # what a chat template of this form has in its source
    openings: tuple[str, ...]  # Any of them begins the calls, wherever it stands in an answer.
    each: str
    before: str = ""
    between: str | None = None  # None if a turn holds only one call
    after: str = ""
    first_openings: tuple[str, ...] = ()  # These begin the calls only as an answer's first text.
    read_one: call_syntax.CallReader = call_syntax.json_object
    id_length: int | None = None  # if the template insists on one
    tools_in_system_turn: bool = False

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Each call has a `name`, and an object as its `arguments`."""
        written = (
            self.each.replace(NAME, call["name"]).replace(ARGUMENTS, as_json(call["arguments"]))
            for call in calls
        )
        return self.before + (self.between or "").join(written) + self.after

    def as_written(self, start: str) -> str:
        """The `start` of a model's calls, with the opening that `write` gives them."""
        own = next((one for one in self.openings if (self.before + self.each).startswith(one)), "")
        used = next((one for one in self.openings if start.startswith(one)), None)
        return start if used is None else own + start.removeprefix(used)

    def read(self, text: str, functions: Mapping[str, Schema]) -> tuple[list[tuple[str, str]], int]:
        """The calls of `functions` that `text` begins with, as names and arguments in JSON, and
        where they end."""
        calls, end = [], 0
        with suppress(ValueError, RecursionError):
            while True:
                call = self.read_one(text, _past(self._lead, text, end), functions)
                if call.name not in functions or not isinstance(call.arguments, dict):
                    break
                calls.append((call.name, as_json(call.arguments)))
                end = _past(self._trail, text, call.end)
        return calls, end

    @cached_property
    def _lead(self) -> re.Pattern[str]:
        tags = [one for one in (*self.openings, *self.first_openings) if one != "{"]
        return _any_run_of([*tags, "[", ",", ";"])

    @cached_property
    def _trail(self) -> re.Pattern[str]:
        return _any_run_of([*TAG.findall(self.each.partition(ARGUMENTS)[2] + self.after), "]"])


def as_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()  # half of a surrogate pair


def _any_run_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(map(re.escape, texts))}|\s)*")


def _past(run: re.Pattern[str], text: str, start: int) -> int:
    found = run.match(text, start)
    assert found  # A run may be empty.
    return found.end()


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_TAGGED_OBJECT = f"<tool_call>\n{_OBJECT}\n</tool_call>"

# A schema can only hold JSON, so `each` is JSON even where a model left alone writes otherwise.
_FORMS = (
    CallForm(  # gpt-oss
        sign="<|channel|>commentary",
        openings=(),
        first_openings=("to=functions.",),
        each="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        read_one=call_syntax.json_after(r"([\w.-]+).*?<\|message\|>"),
    ),
    CallForm(  # Gemma 4
        sign="<|tool_call>",
        openings=("<|tool_call>",),
        each="<|tool_call>call:$name$arguments<tool_call|>",
        between="",
        read_one=call_syntax.gemma_or_json,
    ),
    CallForm(  # Qwen3.5
        sign="<parameter=",
        openings=("<tool_call>",),
        each=_TAGGED_OBJECT,
        between="\n",
        read_one=call_syntax.xml_or_json,
    ),
    CallForm(  # Hermes: Qwen2.5, Qwen3, SmolLM3
        sign="<tool_call>",
        openings=("<tool_call>",),
        each=_TAGGED_OBJECT,
        between="\n",
    ),
    CallForm(  # Ministral 3
        sign="[ARGS]",
        openings=("[TOOL_CALLS]",),
        each="[TOOL_CALLS]$name[ARGS]$arguments",
        between="",
        read_one=call_syntax.json_after(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]"),
        id_length=9,
    ),
    CallForm(  # Mistral
        sign="[TOOL_CALLS]",
        openings=("[TOOL_CALLS]",),
        before="[TOOL_CALLS][",
        each=_OBJECT,
        between=", ",
        after="]",
        id_length=9,
    ),
    CallForm(  # Phi-4-mini
        sign="<|/tool|>",
        openings=("<|tool_call|>",),
        first_openings=("functools", "["),
        before="<|tool_call|>[",
        each=_OBJECT,
        between=", ",
        after="]<|/tool_call|>",
        tools_in_system_turn=True,
    ),
    CallForm(  # Granite 3
        sign="<|tool_call|>",
        openings=("<|tool_call|>", "<tool_call>"),
        before="<|tool_call|>[",
        each=_OBJECT,
        between=", ",
        after="]",
    ),
    CallForm(  # Llama 3.1 and later
        sign="ipython",
        openings=("<|python_tag|>",),
        first_openings=("{",),
        each='{"name": "$name", "parameters": $arguments}',
    ),
)


def call_form_of(template_source: str) -> CallForm | None:
    return next((form for form in _FORMS if form.sign in template_source), None)

"""A model's Jinja chat template, rendered in a sandbox with the helpers that transformers gives."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxmill.errors import BadInputError, RequestError
from onnxmill.source.chat_disguise import VARIABLE, Disguise, SeeThrough
from onnxmill.source.chat_input import Chat

_SAMPLE_CHATS = (
    ("system", "user"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool"),
)
# Marks where a message ends. A template that trims the message takes its space away.
_CUT = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "documents": None, **special_tokens}
        self.source, self._environment, self._names = source, environment, names
        try:
            self._template = environment.from_string(source, globals=names)
        except TemplateError as error:
            raise BadInputError(
                f"The model's chat template is not valid Jinja: {error}. Fix it and export again."
            ) from None

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that it reads."""
        names = self._environment.parse(self.source).find_all(nodes.Name)
        return frozenset(one.name for one in names if one.ctx == "load")

    def render(
        self,
        chat: Chat,
        now: datetime,
        disguise: Disguise | None = None,
        adapt: Callable[[Chat], Chat] = lambda chat: chat,
    ) -> str:
        """The text up to where the model goes on. What `adapt` adds to a chat is not disguised."""
        chat = adapt(chat.with_texts(disguise.hide) if disguise else chat)
        if not chat.continue_final_message:
            return self._run(chat, now, disguise)
        *earlier, last = chat.messages
        marked = replace(chat, messages=[*earlier, {**last, "content": last["content"] + _CUT}])
        text, found, rest = self._run(marked, now, disguise).rpartition(_CUT.strip())
        if not found:
            message = "The model's chat template drops the final message, so it cannot go on."
            raise RequestError(message, "chat_template_error", "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()

    def _run(self, chat: Chat, now: datetime, disguise: Disguise | None) -> str:
        template = self._seeing_through if disguise else self._template
        try:
            return template.render(
                {**chat.variables, VARIABLE: disguise},
                messages=chat.messages,
                tools=chat.tools,
                add_generation_prompt=chat.add_generation_prompt,
                strftime_now=now.strftime,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
                f"The model's chat template refused these messages: {error}",
                "chat_template_error",
                "messages",
            ) from None

    def own_texts(self) -> Iterator[str]:
        """What it can write on any branch, and what it puts together for each role."""
        yield from self._literals(self._environment.parse(self.source))
        for roles in _SAMPLE_CHATS:
            chat = Chat([{"role": role, "content": ""} for role in roles])
            with suppress(RequestError):
                yield self.render(chat, datetime.now())

    def _literals(self, node: nodes.Node) -> Iterator[str]:
        match node:
            case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
                yield text
            case nodes.Name(name=name) if isinstance(token := self._names.get(name), str):
                yield token
            case nodes.Compare() | nodes.Call(node=nodes.Name(name="raise_exception")):
                pass
            case nodes.Getitem(node=container):
                yield from self._literals(container)
            case _:
                for child in node.iter_child_nodes():
                    yield from self._literals(child)

    @cached_property
    def _seeing_through(self) -> Template:
        tree = SeeThrough().visit(self._environment.parse(self.source))
        tree.set_environment(self._environment)
        return self._environment.from_string(tree, globals=self._names)


def named_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Such as `bos_token`. A template may write them."""
    return {
        name: text
        for name, text in tokenizer_config.items()
        if name.endswith("_token") and isinstance(text, str)
    }


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter would escape HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)

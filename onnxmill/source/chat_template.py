"""A model's Jinja chat template, rendered in a sandbox with the helpers that transformers gives."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxmill.errors import BadInputError, RequestError
from onnxmill.source.chat_disguise import VARIABLE, Disguise, SeeThrough

_SAMPLE_CHATS = (
    ("system", "user"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool"),
)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "tools": None, "documents": None, **special_tokens}
        self._source, self._environment, self._names = source, environment, names
        try:
            self._template = environment.from_string(source, globals=names)
        except TemplateError as error:
            raise BadInputError(
                f"The model's chat template is not valid Jinja: {error}. Fix it and export again."
            ) from None

    def render(
        self, messages: Sequence[Mapping[str, str]], now: datetime, disguise: Disguise | None = None
    ) -> str:
        """The text up to where the assistant's answer begins."""
        template = self._template
        if disguise:
            template = self._seeing_through
            messages = [
                {key: text if key == "role" else disguise.hide(text) for key, text in turn.items()}
                for turn in messages
            ]
        try:
            return template.render(
                {VARIABLE: disguise},
                messages=messages,
                add_generation_prompt=True,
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
        yield from self._literals(self._environment.parse(self._source))
        for roles in _SAMPLE_CHATS:
            with suppress(RequestError):
                yield self.render([{"role": role, "content": ""} for role in roles], datetime.now())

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
        tree = SeeThrough().visit(self._environment.parse(self._source))
        tree.set_environment(self._environment)
        return self._environment.from_string(tree, globals=self._names)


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

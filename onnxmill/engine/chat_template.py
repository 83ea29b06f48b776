"""A model's Jinja chat template, rendered in a sandbox with the helpers that transformers gives."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxmill.engine.request import RequestError
from onnxmill.errors import BadInputError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "tools": None, "documents": None, **special_tokens}
        try:
            self._template = environment.from_string(source, globals=names)
        except TemplateError as error:
            raise BadInputError(
                f"The model's chat template is not valid Jinja: {error}. Fix it and export again."
            ) from None

    def render(self, messages: Sequence[Mapping[str, str]], now: datetime) -> str:
        """The text up to where the assistant's answer begins."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, strftime_now=now.strftime
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
                f"The model's chat template refused these messages: {error}",
                "chat_template_error",
                "messages",
            ) from None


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

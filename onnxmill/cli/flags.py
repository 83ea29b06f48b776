"""Turns a settings model's fields into flags, so that both have the same names and words."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar, get_args

import typer
from pydantic import BaseModel

from onnxmill.cli.output import print_note
from onnxmill.config.declarations import as_parameter
from onnxmill.config.job import with_line_breaks
from onnxmill.config.labels import split_labels

Command = TypeVar("Command", bound=Callable[..., None])


def _stops(typed: list[str] | None) -> list[str] | None:
    return list(map(with_line_breaks, typed)) if typed else None


def _labels(typed: list[str] | None) -> list[str] | None:
    return [label for some in typed for label in split_labels(some)] if typed else None


def _prompt_text(flag: typer.CallbackParam, typed: str | None) -> str | None:
    """A prompt may well mean the two characters, as code and JSON do, so it stays as it is."""
    if typed and "\\n" in typed and "\n" not in typed:
        print_note(
            f"Warning: {flag.opts[0]} holds a backslash and an n, and the model gets them as they "
            "are. For a line break, write $'…\\n…' in the shell."
        )
    return typed


_AS_TYPED: dict[str, Callable[..., object]] = {
    "stop": _stops,
    "labels": _labels,
    "template": _prompt_text,
    "system": _prompt_text,
}


def with_flags(model: type[BaseModel], names: Iterable[str] = ()) -> Callable[[Command], Command]:
    """The command gets `names`, by default all fields, in its `**flags`, unless it has its own."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        wanted = dict.fromkeys(names or model.model_fields)
        added = [_flag(model, name) for name in wanted if name not in signature.parameters]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own] + added
        parameters.sort(key=lambda each: each.name in ("store", "as_json"))  # last in the help
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def argument(model: type[BaseModel], name: str) -> Any:
    return typer.Argument(help=model.model_fields[name].description)


def _flag(model: type[BaseModel], name: str) -> inspect.Parameter:
    parameter, metavar = as_parameter(model, name), None
    kind = parameter.annotation
    if any(isinstance(part, type) and issubclass(part, BaseModel) for part in get_args(kind)):
        kind, metavar = str | None, "JSON"  # which the nested model reads itself
    flag = name.replace("_", "-")
    has_off_form = kind in (bool, bool | None) and parameter.default is not False
    option = typer.Option(
        f"--{flag}/--no-{flag}" if has_off_form else f"--{flag}",
        help=model.model_fields[name].description,
        metavar=metavar,
        callback=_AS_TYPED.get(name),
    )
    return parameter.replace(annotation=Annotated[kind, option])

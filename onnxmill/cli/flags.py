"""Turns a settings model's fields into flags, so that both have the same names and words."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar, cast, get_args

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


def _system(flag: typer.CallbackParam, typed: str | None) -> str | None:
    if typed and os.path.isfile(os.path.expanduser(typed.removeprefix("@"))):  # noqa: PTH111, PTH113
        print_note(
            "Warning: --system names a file, and the model gets that name, not the file's text. "
            "For the text, use --system-file."
        )
    return _prompt_text(flag, typed)


_AS_TYPED: dict[str, Callable[..., object]] = {
    "stop": _stops,
    "labels": _labels,
    "template": _prompt_text,
    "system": _system,
}


def with_flags(model: type[BaseModel], names: Iterable[str] = ()) -> Callable[[Command], Command]:
    """The command gets `names`, by default all fields, in its `**flags`, unless it has its own."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        wanted = dict.fromkeys(names or model.model_fields)
        if "system" in wanted and "system_file" in model.model_fields:
            wanted["system_file"] = None
            command = cast(Command, _reading_system_file(command))
        added = [_flag(model, name) for name in wanted if name not in signature.parameters]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own] + added
        parameters.sort(key=lambda each: each.name in ("store", "as_json"))  # last in the help
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _reading_system_file(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*, system: str | None, system_file: str | None, **flags: Any) -> None:
        from onnxmill.prompts.system_file import system_text

        command(system=system_text(system, system_file), **flags)

    return run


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

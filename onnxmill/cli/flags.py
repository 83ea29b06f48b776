"""Turns a settings model's fields into flags, so that both have the same names and words."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar, get_args

import typer
from pydantic import BaseModel

from onnxmill.cli.output import print_note
from onnxmill.config.job import with_line_breaks

Command = TypeVar("Command", bound=Callable[..., None])

# For the commands that load a model themselves.
ThreadsOption = Annotated[
    int | None, typer.Option(help="By default OMP_NUM_THREADS, or the allowed physical cores.")
]
MemoryOption = Annotated[str | None, typer.Option(help="The model's memory budget, such as 8GB.")]
SessionOption = Annotated[str | None, typer.Option(help="ONNX Runtime's options.", metavar="JSON")]


def _stops(typed: list[str] | None) -> list[str] | None:
    return list(map(with_line_breaks, typed)) if typed else None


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
    "template": _prompt_text,
    "system": _prompt_text,
}


def with_flags(model: type[BaseModel], names: Iterable[str]) -> Callable[[Command], Command]:
    """The command gets their values in its `**flags`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [
            _flag(model, name) for name in dict.fromkeys(names) if name not in signature.parameters
        ]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in own + added}
        return command

    return decorate


def _flag(model: type[BaseModel], name: str) -> inspect.Parameter:
    field = model.model_fields[name]
    kind: Any = field.annotation
    metavar = None
    if any(isinstance(part, type) and issubclass(part, BaseModel) for part in get_args(kind)):
        kind, metavar = str | None, "JSON"  # which the nested model reads itself
    flag = name.replace("_", "-")
    option = typer.Option(
        f"--{flag}/--no-{flag}" if field.default is True else f"--{flag}",
        help=field.description,
        metavar=metavar,
        callback=_AS_TYPED.get(name),
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[kind, option],
    )

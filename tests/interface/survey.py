"""Reads the public interface off the code, in the form of `promised.yaml`.

`python -m tests.interface.survey` prints it, for copying a release's new names into that file.
"""

import ast
import dataclasses
import dis
import inspect
import json
import pkgutil
import re
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, get_type_hints

import yaml
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from typer.main import get_command

import onnxmill
from benchmarks import peers
from onnxmill.api.app import create_app
from onnxmill.batch.inbox_config import InboxConfig
from onnxmill.cli.main import app
from onnxmill.config.api import ApiConfig
from onnxmill.config.recipe import Recipe
from onnxmill.flows.inbox import inbox

REPOSITORY = Path(__file__).parents[2]
REQUIRED = inspect.Parameter.empty


def survey():
    parts = (python_names(), commands(get_command(app), "onnxmill"), flows(), files(), others())
    return {heading: entries for part in parts for heading, entries in part}


def entry(name, default=REQUIRED):
    if default is REQUIRED:
        return name
    if isinstance(default, BaseModel):  # whose own keys are listed, and may grow
        return f"{name}={{}}"
    plain = to_jsonable_python(default, fallback=lambda value: "<object>")
    return f"{name}={json.dumps(plain)}"


def parameters(function):
    listed = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind > parameter.POSITIONAL_OR_KEYWORD and "*" not in listed:
            listed.append("*")
        if parameter.kind is parameter.VAR_KEYWORD:
            listed.append("**")
        elif name != "self":
            listed.append(entry(name, parameter.default))
    return listed


def keys(model):
    def default(field):
        return REQUIRED if field.is_required() else field.get_default(call_default_factory=True)

    return ["*", *(entry(f.alias or name, default(f)) for name, f in model.model_fields.items())]


def classes_in(annotation):
    """Our records that a field can hold, however deep in unions and lists."""
    if inspect.isclass(annotation) and field_types(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from classes_in(argument)


def field_types(cls):
    if isinstance(cls, type(BaseModel)):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    return get_type_hints(cls) if dataclasses.is_dataclass(cls) else {}


def members(path, cls):
    """A class that only a field leads to goes by that field's name, so it may move."""
    names = {*dir(cls), *field_types(cls)} - {*dir(BaseModel), *dir(Exception)}
    if inspect.isfunction(cls.__init__):
        code = dis.get_instructions(cls.__init__)
        names |= {step.argval for step in code if step.opname == "STORE_ATTR"}
    public = sorted(name for name in names if not name.startswith("_"))
    yield f"attributes of {path}", public
    for name in public:
        if inspect.isroutine(member := getattr(cls, name, None)):
            yield f"call {path}.{name}", parameters(member)
    for name, annotation in field_types(cls).items():
        for inner in {*classes_in(annotation)} - {cls}:
            yield from members(f"{path}.{name}", inner)


def python_names():
    yield "names in onnxmill.__all__", onnxmill.__all__
    for name in onnxmill.__all__:
        path, value = f"onnxmill.{name}", getattr(onnxmill, name)
        if inspect.isclass(value):
            yield from members(path, value)
        if inspect.isfunction(value) or name in ("Completion", "Model", "RequestError"):
            yield f"call {path}", parameters(value)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"bases of {path}", [base.__name__ for base in value.__mro__[1:-2]]
    yield "call onnxmill.Request", keys(onnxmill.Request)
    tokenizer = sys.modules[onnxmill.Model.__module__].Tokenizer
    yield "call onnxmill.Model.tokenizer.encode", parameters(tokenizer.encode)

    own = {
        name: value
        for name, value in vars(peers).items()
        if name[0] != "_" and (name.isupper() or inspect.getmodule(value) is peers)
    }
    yield "names in benchmarks.peers", list(own)
    for name, value in own.items():
        if inspect.isfunction(value):
            yield f"call benchmarks.peers.{name}", parameters(value)


def commands(command, path):
    def entries(parameter):
        default = REQUIRED if parameter.required else parameter.default
        if parameter.param_type_name == "argument":
            return [entry(parameter.name.upper(), default)]
        flags = [entry(flag, default) for flag in parameter.opts]
        return flags + [entry(flag, None) for flag in parameter.secondary_opts]

    listed = [each for parameter in command.params for each in entries(parameter)]
    flags = [each for each in listed if each.startswith("-")]
    yield f"call `{path}`", [*(each for each in listed if each not in flags), "*", *flags]
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")


def flows():
    deployed = yaml.safe_load((REPOSITORY / "prefect.yaml").read_text())["deployments"]
    found = {each["entrypoint"]: pkgutil.resolve_name(each["entrypoint"]) for each in deployed}
    names = [f"{found[each['entrypoint']].name}/{each['name']}" for each in deployed]
    yield "deployments in prefect.yaml", names
    found["onnxmill.flows.inbox.inbox"] = inbox
    yield "flows", [f"{flow.name}:{entrypoint}" for entrypoint, flow in found.items()]
    for entrypoint, flow in found.items():
        yield f"call {entrypoint}", parameters(flow.fn)


def files():
    def nested(path, model):
        yield f"keys of {path}", keys(model)
        for name, annotation in field_types(model).items():
            inner = [each for each in classes_in(annotation) if issubclass(each, BaseModel)]
            for each in inner:
                kind = f" ({each.__name__})" if len(inner) > 1 else ""
                yield from nested(f"{path}.{name}{kind}", each)

    for name, model in {"recipe": Recipe, "inbox": InboxConfig, "api": ApiConfig}.items():
        yield from nested(name, model)


def others():
    served = create_app(None, SimpleNamespace(name="tiny", version="0"), ApiConfig(model="tiny"))
    yield "routes", sorted(f"{verb}:{r.path}" for r in served.routes for verb in r.methods)

    # Only whole strings count, since a message may go on naming a variable that nothing reads.
    folders = ("onnxmill", "flows", "tasks", "benchmarks")
    texts = [file.read_text() for name in folders for file in (REPOSITORY / name).rglob("*.py")]
    nodes = [node for text in texts if "ONNXMILL_" in text for node in ast.walk(ast.parse(text))]
    strings = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    yield "variables", sorted(text for text in strings if re.fullmatch(r"ONNXMILL_\w+", text))


if __name__ == "__main__":
    indent = {"initial_indent": " " * 4, "subsequent_indent": " " * 4}
    for heading, entries in survey().items():
        lines = textwrap.wrap(" ".join(entries), 100, break_on_hyphens=False, **indent)
        print(f"  {heading}: >", *lines, sep="\n")

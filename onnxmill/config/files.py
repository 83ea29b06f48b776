"""Reads a YAML file into a typed object, and names the file and the key of each mistake."""

import difflib
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, ValidationError
from pydantic_core import ErrorDetails

from onnxmill.errors import BadInputError, refuse_newer
from onnxmill.system.paths import is_folder_reference
from onnxmill.system.resources import parse_size

Model = TypeVar("Model", bound=BaseModel)

SUFFIXES = (".yaml", ".yml")
FORMAT_VERSION = 1  # also of every file that states none

_QUOTE = "If the value is text, put all of it in single quotes"
_INDENT = "Write each key as `key: value`, and indent those of one section alike"

# PyYAML describes its parser's state. By its words, the mistake that leads there; the first counts.
_CAUSES = {
    r"character '\\t'": "it has a tab. Use spaces",
    r"escape": "in double quotes, a backslash begins an escape. Use single quotes",
    r"quoted scalar": "a quote is never closed. Close it",
    r"flow |unhashable": f"brackets or braces do not make a whole list or section. {_QUOTE}",
    r"alias|anchor|tag|any token|block scalar": f"the value begins with a symbol. {_QUOTE}",
    r"single document": "a second document begins. Give each its own file",
    r"simple key": "a key needs a colon and a space after it",
    r"mapping values": f"a colon is out of place. {_QUOTE}. {_INDENT}",
    r"block |not allowed here|document start": f"the line is out of place. {_INDENT}. {_QUOTE}",
}
# These are noticed only some lines after the mistake.
_NOTICED_LATE = re.compile(r"quoted scalar|flow (sequence|mapping)|simple key")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as typed, for the model to convert: `tag: 1.10` is not the number 1.1."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"`{key.value}` is given twice. Remove one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_keys(path: Path) -> dict[str, Any]:
    """The file's keys, without those that were left empty."""
    try:
        keys = yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        raise BadInputError(_explain_yaml_fault(path, error)) from None
    except yaml.YAMLError:
        raise BadInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise BadInputError(f"{path}: a value does not fit its !! tag ({error}).") from None
    except RecursionError:
        raise BadInputError(f"{path} is nested too deeply to be a settings file.") from None
    if not isinstance(keys, dict):
        raise BadInputError(f"{path} must hold `key: value` lines.")
    version = str(keys.pop("format_version", None) or FORMAT_VERSION)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise BadInputError(f"{path}: `format_version` must be a whole number, such as 1.")
    refuse_newer({"format_version": int(version)}, FORMAT_VERSION, path)
    return {str(key): value for key, value in keys.items() if value is not None}


def beside(file: Path, place: str) -> str:
    """A relative path starts at the file that names it, since runs start in other folders."""
    if "://" in place:
        return place
    return str(file.parent.absolute() / Path(place).expanduser())


def model_beside(file: Path, ref: str) -> str:
    return beside(file, ref) if is_folder_reference(ref) else ref


def validated(model: type[Model], keys: Mapping[str, Any], origin: object) -> Model:
    """`origin` is where the user wrote the keys, such as a file."""
    try:
        return model.model_validate(keys)
    except ValidationError as error:
        mistakes = dict.fromkeys(_explain(model, details) for details in error.errors())
        raise BadInputError("\n".join(f"{origin}: {mistake}" for mistake in mistakes)) from None


def checked_by(check: Callable[[str], object]) -> AfterValidator:
    """Lets a check that raises `BadInputError` guard a field, so that its key is named too."""

    def validate(value: str) -> str:
        try:
            check(value)
        except BadInputError as error:
            raise ValueError(str(error)) from None
        return value

    return AfterValidator(validate)


Size = Annotated[str, checked_by(parse_size)]


def nearest_name(name: str, valid: Sequence[str]) -> str | None:
    by_lowercase = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(name.lower().strip(), by_lowercase, n=1)
    return by_lowercase[matches[0]] if matches else None


def did_you_mean(name: str, valid: Sequence[str]) -> str:
    if nearest := nearest_name(name, valid):
        return f"Did you mean `{nearest}`?"
    return f"Valid names: {', '.join(valid)}."


def _explain_yaml_fault(path: Path, error: yaml.MarkedYAMLError) -> str:
    said, cause = f"{error.context} {error.problem}", error.problem
    if type(error) is not yaml.MarkedYAMLError:  # which we raise ourselves, in our own words
        cause = next((words for sign, words in _CAUSES.items() if re.search(sign, said)), cause)
    mark = (error.context_mark if _NOTICED_LATE.search(said) else None) or error.problem_mark
    if mark is None:
        return f"{path}: not valid YAML: {cause}."
    lines = (mark.buffer or "").rstrip("\0").splitlines()
    text = "".join(lines[mark.line : mark.line + 1]).strip()[:80]
    shown = f" The line is: {text}" if text else ""
    return f"{path}, line {mark.line + 1}: not valid YAML: {cause}.{shown}"


def _explain(model: type[BaseModel], details: ErrorDetails) -> str:
    key = ".".join(map(str, details["loc"]))
    match details["type"]:
        case "extra_forbidden":
            *parents, name = details["loc"]
            section, dot, inner = str(name).partition(".")
            if dot and section in _keys_at(model, parents):
                return f"unknown key `{key}`. Write it as `{section}: {{{inner}: …}}`."
            return f"unknown key `{key}`. {did_you_mean(str(name), _keys_at(model, parents))}"
        case "missing":
            return f"`{key}` is required."
        case "literal_error":
            choices = re.findall(r"'([^']*)'", details["ctx"]["expected"])
            typed = str(details["input"])
            return f"`{key}` cannot be {typed!r}. {did_you_mean(typed, choices)}"
        case "model_type":
            return f"`{key}` must hold keys: {', '.join(_keys_at(model, details['loc']))}."
        case "string_type" if isinstance(details["input"], dict | list):
            return f"`{key}` must be text. If it begins with {{ or [, put it in single quotes."
        case "value_error":
            reason = str(details["ctx"]["error"])
            sentence = reason if reason.endswith((".", "?")) else f"{reason}."
            return f"`{key}`: {sentence}" if key else sentence
    typed = f", not {details['input']!r}" if isinstance(details["input"], str) else ""
    return f"`{key}`: {details['msg']}{typed}."


def _keys_at(model: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    for step in location:
        if isinstance(step, str) and (field := model.model_fields.get(step)):
            model = next(_models_in(field.annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for part in typing.get_args(annotation):
        yield from _models_in(part)

"""Reads a setting's one declaration, its pydantic field, for everything that follows from it."""

import inspect
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model


class Mark(Enum):
    """Goes in a field's `Annotated`."""

    # A recipe key that is also a flag and a flow parameter.
    OVERRIDABLE = auto()
    # Changing it calls for no new build or job. Any field without this mark does.
    SAME_RESULT = auto()


class StrictKeys(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def marked(model: type[BaseModel], mark: Mark) -> list[str]:
    return [name for name, field in model.model_fields.items() if mark in field.metadata]


def result_fields(settings: BaseModel) -> Iterator[tuple[str, Any]]:
    """Those that are set and may change the result, under keys such as `calibration.seed`."""
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if Mark.SAME_RESULT in field.metadata or value == field.default:
            continue
        if isinstance(field.default, BaseModel):
            yield from ((f"{name}.{key}", inner) for key, inner in result_fields(value))
        else:
            yield name, value


def overrides_of(model: type[BaseModel], names: Iterable[str]) -> type[BaseModel]:
    """These fields as overrides of a file's keys: None keeps what the file says."""
    kinds, fields = get_type_hints(model), dict[str, Any]()
    for name in names:
        field = model.model_fields[name]
        usual = f" By default {field.default}." if type(field.default) in (str, int) else ""
        fields[name] = kinds[name] | None, Field(None, description=f"{field.description}{usual}")
    return create_model("Overrides", **fields)


def as_parameter(model: type[BaseModel], name: str, any_form: bool = False) -> inspect.Parameter:
    """With `any_form`, its type includes those that the field converts, such as one for a list.

    The type has no limits. The model checks those, and explains them better than a caller would.
    """
    field, kind = model.model_fields[name], get_type_hints(model)[name]
    for step in field.metadata:
        if any_form and isinstance(step, BeforeValidator):
            kind = step.json_schema_input_type
    default = inspect.Parameter.empty if field.is_required() else field.default
    if isinstance(default, BaseModel):
        kind, default = kind | None, None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)

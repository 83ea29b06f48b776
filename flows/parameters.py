"""Gives a flow the parameters that settings models declare."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from onnxmill.config.declarations import as_parameter

R = TypeVar("R")


def with_parameters(
    *models: type[BaseModel], positional: Sequence[str], no_others: bool = False
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Goes under `@flow`. The function gets every parameter by name, defaults included.

    Callers rely on the order of `positional`. The models' other fields are keyword-only.
    """
    homes = {name: model for model in models for name in model.model_fields}
    declared = {name: as_parameter(model, name, any_form=True) for name, model in homes.items()}
    leading = [
        declared.pop(n).replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in positional
    ]
    parameters = leading if no_others else [*leading, *declared.values()]

    def decorate(run: Callable[..., R]) -> Callable[..., R]:
        signature = inspect.signature(run).replace(parameters=parameters)

        @functools.wraps(run)
        def run_by_name(*args: Any, **kwargs: Any) -> R:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            return run(**given.arguments)

        # The form in Prefect's UI takes its help from the docstring.
        helps = [f"    {n}: {homes[n].model_fields[n].description}" for n in signature.parameters]
        run_by_name.__doc__ = "\n".join([inspect.getdoc(run) or "", "", "Args:", *helps])
        run_by_name.__signature__ = signature  # type: ignore[attr-defined]
        return run_by_name

    return decorate

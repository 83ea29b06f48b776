"""`onnxmill.export`, `generate` and `evaluate`: the flows, with a Prefect API if they need one.

Everything is imported on use, so that `import onnxmill` stays quick.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from onnxmill.errors import BadInputError, PassingFaultError

if TYPE_CHECKING:
    from onnxmill.batch.estimate import Estimate
    from onnxmill.batch.summary import Summary
    from onnxmill.config.evaluate import EvaluateParameters
    from onnxmill.config.job import JobParameters
    from onnxmill.evaluation.result import Evaluation
    from onnxmill.exporting.result import ExportResult

# A private server's address is in the environment, where another thread would take it for the
# user's own, and lose it when the first call ends. So such calls take turns.
_PRIVATE_SERVER = threading.RLock()


def export(source: str | Path, **options: Any) -> "ExportResult":
    """Export a model, compare it with PyTorch, and publish it if it passes.

    `options` are the flags of `onnxmill export`, with underscores.
    """
    parameters = _with_plain_paths(source=source, **options)
    check_before_export(**parameters)

    from onnxmill.flows.export import export as export_flow

    with _api():
        result: ExportResult = export_flow(**parameters)
    return result


@overload
def generate(
    input: str | Path,
    model: str | Path,
    output: str | Path,
    *,
    dry_run: Literal[False] = False,
    **options: Any,
) -> "Summary": ...
@overload
def generate(
    input: str | Path,
    model: str | Path,
    output: str | Path,
    *,
    dry_run: Literal[True],
    **options: Any,
) -> "Estimate": ...
def generate(
    input: str | Path,
    model: str | Path,
    output: str | Path,
    *,
    dry_run: bool = False,
    **options: Any,
) -> "Summary | Estimate":
    """Answer a file or a folder of prompts. Call it again with the same output to resume.

    `options` are the flags of `onnxmill generate`, with underscores.
    """
    from onnxmill.flows.generate import generate as generate_flow

    fields = _with_plain_paths(input=input, model=model, output=output, **options)
    params = checked_job(fields, has_api=_caller_has_api())
    with _api():
        result: Summary | Estimate = generate_flow(**dict(params), dry_run=dry_run)
    return result


def evaluate(
    input: str | Path,
    model: str | Path | Sequence[str | Path],
    expected: str,
    output: str | Path,
    **options: Any,
) -> "Evaluation":
    """Score a model, or a list of them, against a column. Call it again to resume.

    `options` are the flags of `onnxmill evaluate`, with underscores.
    """
    from onnxmill.flows.evaluate import evaluate as evaluate_flow

    models = list(map(_plain, [model] if isinstance(model, str | os.PathLike) else model))
    fields = _with_plain_paths(input=input, expected=expected, output=output, **options)
    params = checked_evaluation(fields | {"model": models}, has_api=_caller_has_api())
    with _api():
        evaluation: Evaluation = evaluate_flow(**dict(params))
    return evaluation


def check_before_export(source: str, **options: Any) -> None:
    """Finds the mistakes that should not have to wait for Prefect to load, or for a server."""
    from onnxmill.config.files import did_you_mean
    from onnxmill.config.recipe import ExportParameters, Recipe, resolve_recipe
    from onnxmill.exporting.preflight import check_export

    known = list(ExportParameters.model_fields)
    if unknown := next((name for name in options if name not in known), None):
        raise BadInputError(f"export: unknown key `{unknown}`. {did_you_mean(unknown, known)}")
    overrides = {name: value for name, value in options.items() if name in Recipe.model_fields}
    check_export(resolve_recipe(source, **overrides), options.get("store"))


def checked_job(fields: dict[str, Any], has_api: bool = False) -> "JobParameters":
    """Finds the mistakes that should not have to wait for a server."""
    from onnxmill.batch.preflight import check_job
    from onnxmill.config.files import validated
    from onnxmill.config.job import JobParameters

    params = validated(JobParameters, fields, "generate")
    _require_api_for_scheduler(params, has_api)
    check_job(params)
    return params


def checked_evaluation(fields: dict[str, Any], has_api: bool = False) -> "EvaluateParameters":
    from onnxmill.config.evaluate import EvaluateParameters
    from onnxmill.config.files import validated
    from onnxmill.evaluation.stages import check_evaluation
    from onnxmill.prompts.system_file import with_system_text

    params = with_system_text(validated(EvaluateParameters, fields, "evaluate"))
    _require_api_for_scheduler(params, has_api)
    with suppress(PassingFaultError):  # The flow waits out faults.
        check_evaluation(params)
    return params


def _require_api_for_scheduler(params: "JobParameters", has_api: bool) -> None:
    from onnxmill.pipeline.server import configured_api_url

    if params.scheduler and not (has_api or configured_api_url()):
        raise BadInputError(
            "A scheduler's workers must reach Prefect's API, and a temporary one is private to "
            "this machine. Start a server, as `onnxmill up` does, and set PREFECT_API_URL."
        )


def _with_plain_paths(**values: Any) -> dict[str, Any]:
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: Any) -> Any:
    """A path is made absolute, so that it is never taken for the name of a recipe or a model."""
    return str(Path(value).expanduser().absolute()) if isinstance(value, os.PathLike) else value


@contextmanager
def _api() -> Iterator[None]:
    """Prefect is imported by now. Imported inside the block, it would keep a temporary server's
    address for the caller's own later flows."""
    from onnxmill.pipeline.server import configured_api_url, prefect_api

    if _caller_has_api():
        yield
        return
    with _PRIVATE_SERVER:
        configured = configured_api_url()
    with nullcontext() if configured else _PRIVATE_SERVER, prefect_api():
        yield


def _caller_has_api() -> bool:
    """Whether we are inside the caller's own run, or under settings that they made in code."""
    from prefect.context import FlowRunContext, TaskRunContext
    from prefect.settings import get_current_settings

    from onnxmill.pipeline.server import configured_api_url

    if FlowRunContext.get() or TaskRunContext.get():
        return True
    return bool(get_current_settings().api.url) and not configured_api_url()

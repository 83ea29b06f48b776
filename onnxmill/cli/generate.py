"""`onnxmill generate`"""

import json
from itertools import islice
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnxmill.cli.flags import argument, with_flags
from onnxmill.cli.output import JsonOption, print_result, show_progress
from onnxmill.config.job import DryRun, JobParameters
from onnxmill.errors import BadInputError
from onnxmill.pipeline.server import prefect_api
from onnxmill.pipeline.shortcuts import checked_job
from onnxmill.store import open_storage

if TYPE_CHECKING:
    from onnxmill.batch.summary import Summary

InputArgument = Annotated[str, argument(JobParameters, "input")]
OutputOption = Annotated[
    str | None, typer.Option(help=JobParameters.model_fields["output"].description)
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help=DryRun.model_fields["dry_run"].description)
]

_ANSWERS_SHOWN = 3


@with_flags(JobParameters, ["model", *JobParameters.model_fields])
def generate(
    input: InputArgument,
    output: OutputOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    **flags: Any,
) -> None:
    """Answer a file of prompts. Run the same command again to resume."""
    if dry_run:
        _estimate(output, {"input": input, **flags}, as_json)
        return
    if output is None:
        raise BadInputError("Give --output: the folder or s3:// prefix that takes the answers.")
    params = checked_job({"input": input, "output": output, **flags})
    with show_progress(), prefect_api():
        from onnxmill.flows.generate import generate as generate_flow

        summary = generate_flow(**dict(params))
    print_result(summary.model_dump(mode="json"), "" if as_json else _report(summary), as_json)


def _estimate(output: str | None, fields: dict[str, Any], as_json: bool) -> None:
    from onnxmill.batch.estimate import estimate_job

    with TemporaryDirectory() as unused, show_progress() as progress:
        # The estimate is for this machine, and a scheduler would refuse a local output.
        place = {"output": output} if output else {"output": unused, "scheduler": None}
        params = checked_job(fields | place, has_api=True)
        estimate = estimate_job(params, progress)
    print_result(estimate.model_dump(mode="json"), estimate.text(), as_json)


def _report(summary: "Summary") -> str:
    from onnxmill.batch.summary import RESULTS

    with open_storage(summary.output).open(RESULTS) as results:
        lines = [_sample(json.loads(line)) for line in islice(results, _ANSWERS_SHOWN)]
    return "\n".join([*lines, "", summary.text()])


def _sample(line: dict[str, Any]) -> str:
    text = " ".join(_answer(line["response"]["body"]["choices"][0]).split())
    return f"{line['custom_id']}: {text if len(text) <= 200 else text[:199] + '…'}"


def _answer(choice: dict[str, Any]) -> str:
    message = choice.get("message") or {"content": choice["text"]}
    if calls := message.get("tool_calls"):
        return " ".join("{name}({arguments})".format_map(call["function"]) for call in calls)
    if probabilities := choice.get("probabilities"):
        return f"{message['content']} ({max(probabilities.values()):.0%})"
    return str(message["content"] or ("(only reasoning)" if message.get("reasoning") else ""))

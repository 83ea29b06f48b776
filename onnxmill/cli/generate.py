"""`onnxmill generate`"""

import json
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from onnxmill.cli.flags import argument, with_flags
from onnxmill.cli.output import JsonOption, print_result, show_progress
from onnxmill.config.job import JobParameters
from onnxmill.pipeline.server import prefect_api
from onnxmill.pipeline.shortcuts import checked_job
from onnxmill.store import open_storage

if TYPE_CHECKING:
    from onnxmill.batch.summary import Summary

InputArgument = Annotated[str, argument(JobParameters, "input")]

_ANSWERS_SHOWN = 3


@with_flags(JobParameters, ["model", "output", *JobParameters.model_fields])
def generate(input: InputArgument, as_json: JsonOption = False, **flags: Any) -> None:
    """Answer a file of prompts. Run the same command again to resume."""
    params = checked_job({"input": input, **flags})
    with show_progress(), prefect_api():
        from onnxmill.flows.generate import generate as generate_flow

        summary = generate_flow(**dict(params))
    print_result(summary.model_dump(mode="json"), "" if as_json else _report(summary), as_json)


def _report(summary: "Summary") -> str:
    from onnxmill.batch.summary import RESULTS

    with open_storage(summary.output).open(RESULTS) as results:
        lines = [_sample(json.loads(line)) for line in islice(results, _ANSWERS_SHOWN)]
    return "\n".join([*lines, "", summary.text()])


def _sample(line: dict[str, Any]) -> str:
    choice = line["response"]["body"]["choices"][0]
    text = " ".join(
        (choice["message"]["content"] if "message" in choice else choice["text"]).split()
    )
    return f"{line['custom_id']}: {text if len(text) <= 200 else text[:199] + '…'}"

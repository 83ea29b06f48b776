"""`onnxmill evaluate`"""

from typing import Annotated, Any

from onnxmill.cli.flags import argument, with_flags
from onnxmill.cli.output import JsonOption, print_result, show_progress
from onnxmill.config.evaluate import EvaluateParameters
from onnxmill.pipeline.server import prefect_api
from onnxmill.pipeline.shortcuts import checked_evaluation

InputArgument = Annotated[str, argument(EvaluateParameters, "input")]

_FIRST = ("model", "expected", "output", "labels", "metric", "pytorch")


@with_flags(EvaluateParameters, [*_FIRST, *EvaluateParameters.model_fields])
def evaluate(input: InputArgument, as_json: JsonOption = False, **flags: Any) -> None:
    """Score models on a file with expected answers. Run the same command again to resume."""
    from onnxmill.evaluation.wording import as_text

    params = checked_evaluation({"input": input, **flags})
    with show_progress(), prefect_api():
        from onnxmill.flows.evaluate import evaluate as evaluate_flow

        evaluation = evaluate_flow(**dict(params))
    print_result(evaluation.model_dump(mode="json"), as_text(evaluation), as_json)

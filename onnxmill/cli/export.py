"""`onnxmill export`"""

from typing import Annotated, Any

from onnxmill.cli.flags import argument, with_flags
from onnxmill.cli.output import JsonOption, StoreOption, print_result, show_progress
from onnxmill.config.recipe import ExportParameters
from onnxmill.pipeline.server import prefect_api
from onnxmill.pipeline.shortcuts import check_before_export


@with_flags(ExportParameters)
def export(
    source: Annotated[str, argument(ExportParameters, "source")],
    store: StoreOption = None,
    as_json: JsonOption = False,
    **flags: Any,
) -> None:
    """Export a model to ONNX, compare it with PyTorch, and publish it if it passes.

    Options override the recipe.
    """
    check_before_export(source, store=store, **flags)
    with show_progress(), prefect_api():
        from onnxmill.flows.export import export as export_flow

        result = export_flow(source, store=store, **flags)
    print_result(result.model_dump(mode="json"), result.text(), as_json)

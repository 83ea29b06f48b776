"""`onnxmill export`"""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from onnxmill.cli.output import JsonOption, StoreOption, print_result, show_progress
from onnxmill.pipeline.server import prefect_api


def export(
    source: Annotated[
        str, Argument(help="A recipe's name or file, a Hub id, a folder or an s3:// prefix.")
    ],
    name: Annotated[str | None, Option(help="The model's name in the registry.")] = None,
    revision: Annotated[str | None, Option(help="A Hub branch, tag or commit.")] = None,
    precision: Annotated[
        Literal["int8", "int4", "fp32", "fp16"] | None,
        Option(help="By default int8 on a CPU, and fp16 on a GPU."),
    ] = None,
    max_size: Annotated[
        str | None, Option(help="The most that the artifact may take, such as 270MB; implies int4.")
    ] = None,
    method: Annotated[
        Literal["gptq", "rtn"] | None,
        Option(help="How int4 is rounded: gptq (the default) calibrates, and rtn is quick."),
    ] = None,
    kv_cache: Annotated[
        Literal["auto", "float32", "int8"] | None,
        Option(help="The engine's cache. auto makes it int8 where that pays and is accurate."),
    ] = None,
    provider: Annotated[
        Literal["cpu", "cuda", "dml"] | None, Option(help="Where it will run; by default cpu.")
    ] = None,
    exporter: Annotated[
        Literal["native", "optimum"] | None,
        Option(help="Choose optimum for an architecture that onnxmill does not build."),
    ] = None,
    trust_remote_code: Annotated[
        bool | None, Option(help="Let the model's own Python code run, offline, in the gate.")
    ] = None,
    tag: Annotated[str | None, Option(help="The tag to move; by default latest.")] = None,
    force: Annotated[bool, Option("--force", help="Redo the work if nothing changed.")] = False,
    work_dir: Annotated[str | None, Option(help="Scratch space, with room for a model.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export a model to ONNX, compare it with PyTorch, and publish it if it passes.

    Options override the recipe.
    """
    from onnxmill.config.recipe import resolve_recipe
    from onnxmill.exporting.preflight import check_export

    overrides: dict[str, Any] = {
        "name": name,
        "revision": revision,
        "precision": precision,
        "max_size": max_size,
        "method": method,
        "kv_cache": kv_cache,
        "provider": provider,
        "exporter": exporter,
        "trust_remote_code": trust_remote_code,
        "tag": tag,
    }
    # A mistake should not have to wait for a server.
    check_export(resolve_recipe(source, **overrides), store)
    with show_progress(), prefect_api():
        from onnxmill.flows.export import export as export_flow

        result = export_flow(source, force=force, store=store, work_dir=work_dir, **overrides)
    print_result(result.model_dump(mode="json"), result.text(), as_json)

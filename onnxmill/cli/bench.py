"""`onnxmill bench`"""

from typing import Annotated, Any

from typer import Argument

from onnxmill.cli.flags import with_flags
from onnxmill.cli.output import JsonOption, StoreOption, print_result, show_progress
from onnxmill.config.bench import Workload
from onnxmill.config.files import validated
from onnxmill.config.runtime import RuntimeSettings


@with_flags(RuntimeSettings)
@with_flags(Workload)
def bench(
    ref: Annotated[str, Argument(help="NAME, NAME:TAG, NAME@VERSION or a folder.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
    **flags: Any,
) -> None:
    """Measure a model's latency, throughput and peak memory on this machine."""
    from onnxmill.bench import run_bench

    asked = {name: flags.pop(name) for name in Workload.model_fields}
    workload = validated(Workload, asked, "bench")
    runtime = validated(RuntimeSettings, flags, "bench")
    with show_progress() as progress:
        result = run_bench(ref, workload, runtime, store, progress)
    print_result(result.model_dump(mode="json"), result.text(), as_json)

"""`onnxmill bench`"""

from typing import Annotated, Any

from typer import Argument, Option

from onnxmill.cli.flags import with_flags
from onnxmill.cli.output import JsonOption, StoreOption, print_result, show_progress
from onnxmill.config.files import validated
from onnxmill.config.runtime import RuntimeSettings


@with_flags(RuntimeSettings)
def bench(
    ref: Annotated[str, Argument(help="NAME, NAME:TAG, NAME@VERSION or a folder.")],
    input_tokens: Annotated[int, Option(min=1, help="The length of each prompt.")] = 128,
    new_tokens: Annotated[int, Option(min=1, help="The length of each answer.")] = 32,
    batch_size: Annotated[int, Option(min=1, help="Requests that start together.")] = 1,
    num_beams: Annotated[int, Option(min=1, help="Beams for each request; 1 is greedy.")] = 1,
    warmup: Annotated[int, Option(min=0, help="Batches to run before measuring.")] = 2,
    iterations: Annotated[int, Option(min=1, help="Batches to measure.")] = 10,
    store: StoreOption = None,
    as_json: JsonOption = False,
    **flags: Any,
) -> None:
    """Measure a model's latency, throughput and peak memory on this machine."""
    from onnxmill.bench import Workload, run_bench

    workload = Workload(
        input_tokens=input_tokens,
        new_tokens=new_tokens,
        batch_size=batch_size,
        num_beams=num_beams,
        warmup=warmup,
        iterations=iterations,
    )
    runtime = validated(RuntimeSettings, flags, "bench")
    with show_progress() as progress:
        result = run_bench(ref, workload, runtime, store, progress)
    print_result(result.model_dump(mode="json"), result.text(), as_json)

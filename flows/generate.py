"""plan → run shards → merge"""

from contextlib import closing
from typing import Any

from prefect import flow

from onnxmill.batch.preflight import require_shared
from onnxmill.batch.runs import working_on
from onnxmill.batch.shards import never
from onnxmill.batch.summary import Summary
from onnxmill.config.files import validated
from onnxmill.config.job import Format, JobParameters, with_line_breaks
from onnxmill.config.session import SessionSettings
from onnxmill.system.paths import default_store
from onnxmill.tasks.common import explained, require_lasting_paths, run_progress
from onnxmill.tasks.generate import answer, describe_parameters, merge, plan
from onnxmill.tasks.generate_workers import Workers


@flow(name="generate")
@explained
def generate(
    input: str,
    model: str,
    output: str,
    store: str | None = None,
    *,
    prompt_column: str | None = None,
    template: str | None = None,
    system: str | None = None,
    raw: bool = False,
    encoding: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    seed: int = 0,
    n: int | None = None,
    num_beams: int | None = None,
    stop: list[str] | str | None = None,
    stop_token_ids: list[int] | int | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    repetition_penalty: float | None = None,
    logit_bias: str | dict[str, float] | None = None,
    logprobs: int | None = None,
    echo: bool = False,
    ignore_eos: bool = False,
    response_format: str | dict[str, Any] | None = None,
    skip_special_tokens: bool = True,
    parse_special_tokens: bool = False,
    format: Format = "jsonl",
    max_error_rate: float = 0.05,
    threads: int | None = None,
    memory: str | int | None = None,
    session_options: SessionSettings | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    limit: int | None = None,
    retry_errors: bool = False,
    overwrite: bool = False,
) -> Summary:
    """Answer a file or a folder of prompts. Run it again with the same output to resume."""
    require_lasting_paths(store, input=input, output=output)
    store = store or default_store()
    stop = with_line_breaks(stop) if isinstance(stop, str) else stop  # as in -p stop='\n'
    params = validated(JobParameters, locals(), "generate")
    require_shared(params, input=input, output=output, store=store)

    job = plan(params)
    with working_on(params, job):
        with closing(Workers()) as staff:
            if cluster := staff.cluster_for(params, job):
                cluster.answer(params, job, run_progress(), never)
            else:
                answer(params, job)
        return merge(params, job)


describe_parameters(generate, JobParameters)

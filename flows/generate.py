"""plan → run shards → merge"""

from contextlib import closing
from typing import Any

from prefect import flow

from onnxmill.batch.estimate import Estimate
from onnxmill.batch.preflight import require_shared
from onnxmill.batch.runs import working_on
from onnxmill.batch.shards import never
from onnxmill.batch.summary import Summary
from onnxmill.config.job import DryRun, JobParameters
from onnxmill.flows.job_parameters import job_parameters
from onnxmill.flows.parameters import with_parameters
from onnxmill.system.paths import default_store
from onnxmill.tasks.common import completed, run_progress, with_failure_states
from onnxmill.tasks.generate import answer, estimate, merge, plan
from onnxmill.tasks.generate_workers import Workers


@flow(name="generate")
@with_failure_states
@with_parameters(JobParameters, DryRun, positional=("input", "model", "output", "store"))
def generate(dry_run: bool, **given: Any) -> Summary | Estimate:
    """Answer a file or a folder of prompts. Run it again with the same output to resume."""
    params = job_parameters(JobParameters, given, "generate")
    store = params.store or default_store()
    require_shared(params, input=params.input, output=params.output, store=store)
    if dry_run:
        estimated = estimate(params)
        return completed(estimated, estimated.text())

    job = plan(params)
    with working_on(params, job):
        with closing(Workers()) as workers:
            if cluster := workers.cluster_for(params, job):
                cluster.answer(params, job, run_progress(), never)
            else:
                answer(params, job)
        summary = merge(params, job)
    return completed(summary, summary.text())

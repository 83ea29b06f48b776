"""plan every job → run each → answer in PyTorch → score"""

import logging
from contextlib import closing
from typing import Any

from prefect import flow

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job
from onnxmill.batch.runs import working_on
from onnxmill.batch.shards import never
from onnxmill.batch.summary import Summary
from onnxmill.config.evaluate import EvaluateParameters
from onnxmill.config.job import JobParameters
from onnxmill.evaluation.result import Evaluation
from onnxmill.evaluation.wording import as_text
from onnxmill.flows.job_parameters import job_parameters
from onnxmill.flows.parameters import with_parameters
from onnxmill.tasks.common import completed, run_progress, with_failure_states
from onnxmill.tasks.evaluate import answer_with_source, load, plan_all, score
from onnxmill.tasks.generate import answer, merge
from onnxmill.tasks.generate_workers import Workers

logger = logging.getLogger(__name__)


@flow(name="evaluate")
@with_failure_states
@with_parameters(EvaluateParameters, positional=("input", "model", "expected", "output", "store"))
def evaluate(**given: Any) -> Evaluation:
    """Score models on a file with expected answers. Run it again with the same output to resume."""
    params = job_parameters(EvaluateParameters, given, "evaluate")
    plan = plan_all(params)
    with closing(Workers()) as workers:
        summaries = [_run(entry.job, job, workers) for entry, job in plan.jobs.values()]
    for source in plan.sources:
        answer_with_source(params, plan, source)
    evaluation = score(params, plan, summaries)
    return completed(evaluation, as_text(evaluation))


def _run(params: JobParameters, job: Job, workers: Workers) -> Summary:
    if not JobFolder(params.output).completed_summary(job):
        logger.info("Answering with %s.", job.model.label)
    with working_on(params, job):
        if cluster := workers.cluster_for(params, job):
            cluster.answer(params, job, run_progress(), never)
        else:
            load(params, job)
            answer(params, job)
        return merge(params, job)

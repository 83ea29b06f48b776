"""The stages of an evaluation, around those of its jobs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import httpx
from prefect.artifacts import create_table_artifact

from onnxmill.batch.job import Job
from onnxmill.batch.summary import Summary
from onnxmill.config.evaluate import EvaluateParameters
from onnxmill.config.job import JobParameters
from onnxmill.evaluation import jobs, stages, wording
from onnxmill.evaluation.pytorch import answer_in_pytorch
from onnxmill.evaluation.result import Evaluation
from onnxmill.evaluation.sources import Answerer, SourceAnswers, published
from onnxmill.exporting.published_source import fetch_published_source, find_published_source
from onnxmill.store.cache import open_model
from onnxmill.store.work import work_folder
from onnxmill.tasks.common import run_progress, stage


@stage("plan", timedelta(hours=6))
def plan_all(params: EvaluateParameters) -> stages.Plan:
    return stages.plan_evaluation(params, find_published_source, run_progress())


@stage("load", timedelta(hours=6))
def load(params: JobParameters, job: Job) -> None:
    jobs.load_engine(params, job)


@stage("pytorch", timedelta(days=7))
def answer_with_source(
    params: EvaluateParameters, plan: stages.Plan, source: SourceAnswers
) -> None:
    progress = run_progress()

    @contextmanager
    def open_pytorch() -> Iterator[Answerer]:
        with open_model(source.entry.model.ref, params.store) as build, work_folder() as scratch:
            model = fetch_published_source(published(source.entry), scratch, progress)
            yield lambda requests, progress: answer_in_pytorch(
                build.folder,
                model.folder,
                requests,
                trust_remote_code=model.trust_remote_code,
                now=source.job.created,
                progress=progress,
            )

    stages.answer_with_source(params, plan, source, open_pytorch, progress)


@stage("score", timedelta(hours=6))
def score(params: EvaluateParameters, plan: stages.Plan, summaries: list[Summary]) -> Evaluation:
    evaluation = stages.score_evaluation(params, plan, summaries)
    table = [wording.figures(model) for model in evaluation.distinct_models]
    with suppress(httpx.HTTPError):  # The scores are saved, whether or not the UI hears of them.
        create_table_artifact(table, description="Scores")
    return evaluation

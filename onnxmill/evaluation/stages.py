"""What an evaluation does before and after its models answer."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import combinations

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job
from onnxmill.batch.preflight import check_job
from onnxmill.batch.summary import Summary
from onnxmill.config.evaluate import EvaluateParameters
from onnxmill.errors import BadInputError
from onnxmill.evaluation import jobs
from onnxmill.evaluation.folder import EvaluationFolder
from onnxmill.evaluation.jobs import Entry
from onnxmill.evaluation.page import render_page
from onnxmill.evaluation.result import Evaluation
from onnxmill.evaluation.scoring import compare, score_rows
from onnxmill.evaluation.sources import Answerer, SourceAnswers, published, source_key
from onnxmill.evaluation.task import Task
from onnxmill.progress import Progress, silent
from onnxmill.prompts.files import InputFile, hash_input, list_input
from onnxmill.prompts.quiet import unlogged
from onnxmill.store.cache import open_model
from onnxmill.store.manifest import Manifest

_VERSION_SHOWN = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    jobs: dict[str, tuple[Entry, Job]]  # by version
    sources: list[SourceAnswers]


def check_evaluation(params: EvaluateParameters) -> list[Entry]:
    """Finds the mistakes that show without a model's files. It writes nothing."""
    entries = jobs.enter_models(params)
    for entry in entries:
        if params.pytorch:
            published(entry)
        check_job(entry.job.model_copy(update={"overwrite": params.overwrite}))
    folder = EvaluationFolder(params.output)
    folder.refuse_to_be_read_as(params.input)
    folder.refuse_to_replace_users_files()
    with unlogged():  # Planning a job gives the reader's warnings.
        deque(_task(params, list_input(params.input, params.split)).examples(), maxlen=0)
    return entries


def plan_evaluation(
    params: EvaluateParameters,
    find_source: Callable[[Manifest], object],
    progress: Progress = silent,
) -> Plan:
    """Every job is planned before the first runs, so that the last model cannot waste the wait."""
    entries = check_evaluation(params)
    planned: dict[str, tuple[Entry, Job]] = {}
    for entry in entries:
        model = entry.model
        if model.version in planned:
            first = planned[model.version][0].model.requested
            logger.warning("%s is the same version as %s. It runs once.", model.requested, first)
            continue
        if not (params.scheduler or JobFolder(entry.job.output).summary()):
            with open_model(model.ref, params.store, progress):
                pass  # That has checked its files.
        planned[model.version] = entry, jobs.plan(entry.job, params.overwrite, progress)

    folder, sources = EvaluationFolder(params.output), dict[str, SourceAnswers]()
    for entry, job in planned.values() if params.pytorch else ():
        source = SourceAnswers(entry, job, folder.storage)
        sources.setdefault(source.key, source)
    for source in filter(SourceAnswers.missing_pieces, sources.values()):
        find_source(published(source.entry))
    folder.begin({entry.model.requested: entry.model.version for entry in entries})
    return Plan(entries, planned, list(sources.values()))


def answer_with_source(
    params: EvaluateParameters,
    plan: Plan,
    source: SourceAnswers,
    open_pytorch: Callable[[], AbstractContextManager[Answerer]],
    progress: Progress = silent,
) -> None:
    with unlogged():
        rows = (example.row for example in _answered_task(params, plan).examples())
        source.complete(rows, open_pytorch, progress)


def score_evaluation(
    params: EvaluateParameters, plan: Plan, summaries: Sequence[Summary]
) -> Evaluation:
    """Scores are never saved in part: they take seconds, and so follow any change of metric."""
    titles = _titles([entry for entry, _ in plan.jobs.values()])
    by_version = {summary.model_version: summary for summary in summaries}
    contestants = [
        jobs.contestant(entry, titles[entry.model.version], by_version[entry.model.version])
        for entry in plan.entries
    ]
    answers = {summary.output: jobs.read_answers(summary) for summary in summaries}
    for source in plan.sources:
        title = f"PyTorch ({titles[source.entry.model.version]})"
        contestants.append(source.contestant(title if len(plan.sources) > 1 else "PyTorch"))
        answers[contestants[-1].output] = source.read()
    with unlogged():
        scores = score_rows(_answered_task(params, plan).examples(), list(answers.values()))
    tallies = dict(zip(answers, scores.tallies, strict=True))

    folder = EvaluationFolder(params.output)
    evaluation = Evaluation(
        models=[tallies[each.output].of(each) for each in contestants],
        comparisons=compare([tallies[each.output].scores for each in contestants], _pairs(plan)),
        input=summaries[0].input,
        expected=params.expected,
        metric=params.metric,
        labels=params.labels,
        rows=len(scores.tallies[0].scores),
        left_out=scores.left_out,
        output=folder.uri,
        finished=datetime.now(UTC),
    )
    folder.conclude(evaluation, render_page(evaluation, scores.excerpts))
    return evaluation


def _task(params: EvaluateParameters, files: list[InputFile]) -> Task:
    return Task(files, params.expected, params.metric, params.settings, params.limit)


def _answered_task(params: EvaluateParameters, plan: Plan) -> Task:
    files, sha256 = hash_input(list_input(params.input, params.split))
    if any(job.input_sha256 != sha256 for _, job in plan.jobs.values()):
        raise BadInputError(
            f"{params.input} changed while the models answered it. Put it back and run this "
            "again, or pass --overwrite to have them answer the new one."
        )
    return _task(params, files)


def _pairs(plan: Plan) -> list[tuple[int, int]]:
    """Each model with every other, and with its own source. More would only blunt the test."""
    models = [plan.entries.index(entry) for entry, _ in plan.jobs.values()]
    return [
        *combinations(models, 2),
        *(
            (model, index)
            for index, source in enumerate(plan.sources, start=len(plan.entries))
            for model in models
            if source_key(published(plan.entries[model])) == source.key
        ),
    ]


def _titles(entries: Sequence[Entry]) -> dict[str, str]:
    """By version. A model goes by its name, with its tag or version if another has that name."""
    names, titles = Counter(entry.model.name for entry in entries), {}
    for model in (entry.model for entry in entries):
        is_tag = model.in_store and ":" in model.requested
        exact = f"{model.name}@{model.version[:_VERSION_SHOWN]}"
        plain = model.name if names[model.name] == 1 else exact
        titles[model.version] = model.requested if is_tag else plain
    return titles

"""Whole evaluations, with tiny models."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import onnxmill
from onnxmill.batch import supervisor
from onnxmill.batch.folder import JobConflictError
from onnxmill.batch.workers import resident
from onnxmill.config.evaluate import EvaluateParameters
from onnxmill.errors import BadInputError, RequestError
from onnxmill.evaluation import jobs, sources, stages
from onnxmill.evaluation.folder import EvaluationFolder
from onnxmill.evaluation.result import EVALUATION, PAGE, Evaluation
from onnxmill.evaluation.wording import as_text
from onnxmill.source.download import resolve_source
from onnxmill.store import open_storage
from onnxmill.store.manifest import Validation
from onnxmill.store.registry import Registry
from tests.support.jobs import keys_in, publish, run_job, write_rows
from tests.support.prefect_server import run_json
from tests.support.registry import provenance, write_report

FIXTURE = Path(__file__).parents[1] / "fixtures/evaluation-1"
LABELS = ["on", "no"]
PROMPTS = ["Hi", "Say it again", "What is 2 + 2?", "One more"]


@pytest.fixture(scope="module")
def store(tiny_source, tiny_fp32, tiny_int8, tmp_path_factory):
    """Two builds of one source: `tiny:latest`, and `tiny:small` behind a loosened gate."""
    folder = tmp_path_factory.mktemp("evaluated")
    registry, report = Registry(str(folder / "store")), write_report(folder / "report", "")
    origin = {"source": str(tiny_source), "revision": resolve_source(str(tiny_source)).revision}
    made = provenance().model_copy(update=origin)
    for tag, artifact, loosened in [("latest", tiny_fp32, ()), ("small", tiny_int8, ("max_kl",))]:
        passed = Validation(gate_fingerprint="", loosened=loosened, figures={"mean_kl": 0.29})
        registry.advance_tag(registry.publish("tiny", artifact, made, passed, report=report), tag)
    yield str(folder / "store")
    resident.release()


@pytest.fixture(scope="module")
def rows(tiny_fp32, tmp_path_factory):
    """`tiny:latest` has three of five right: one is wrong, one an error, and a sixth left out."""
    said = [one.text for one in onnxmill.load(tiny_fp32).generate(PROMPTS, labels=LABELS)]
    pairs = [("", "on"), *zip(PROMPTS, [said[0][::-1], *said[1:]], strict=True), ("Ho", None)]
    lines = [{"prompt": prompt, "truth": truth, "other": "on"} for prompt, truth in pairs]
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", lines)


@pytest.fixture
def order(rows, store, tmp_path):
    fields = {"input": rows, "model": "tiny", "expected": "truth", "labels": LABELS, "threads": 1}
    fields |= {"output": str(tmp_path / "out"), "store": store}
    return lambda **changes: EvaluateParameters(**fields | changes)


def planned(params):
    return stages.plan_evaluation(params, find_source=lambda manifest: None)


def evaluated(params):
    """The flow's stages, without Prefect."""
    plan = planned(params)
    return stages.score_evaluation(params, plan, [run_job(e.job) for e, _ in plan.jobs.values()])


def test_the_command_scores_builds_and_their_source(rows, store, prefect_api, s3_uri):
    task = {"expected": "truth", "labels": ",".join(LABELS), "store": store, "output": s3_uri}
    flags = [f"--{name}={value}" for name, value in task.items()]
    printed = run_json("evaluate", rows, "--model=tiny:small", "--model=tiny", "--pytorch", *flags)
    small, full, pytorch = printed["models"]
    assert [one["model"] for one in (small, full)] == ["tiny:small", "tiny"]
    assert (printed["rows"], printed["left_out"], full["score"], full["errors"]) == (5, 1, 0.6, 1)
    assert (pytorch["runtime"], pytorch["confusion"]) == ("pytorch", full["confusion"])
    assert 0 < small["size"] < full["size"] and full["rows_per_second"] > 0
    pairs = [{pair["first"], pair["second"]} for pair in printed["comparisons"]]
    assert pairs == [{0, 1}, {0, 2}, {1, 2}]
    storage = open_storage(s3_uri)
    assert json.loads(storage.read(EVALUATION)) == printed and storage.stat(PAGE)

    answers = [entry for entry in storage.list() if "/" in entry.key]
    again = onnxmill.evaluate(rows, ["tiny", "tiny:small"], pytorch=True, **task)
    assert [model.score for model in again.models] == [0.6, small["score"], 0.6]
    assert [entry for entry in storage.list() if "/" in entry.key] == answers
    assert "tiny:small passed a loosened gate: max_kl." in as_text(again)


def test_answers_are_kept_for_as_long_as_they_hold(order, warnings_logged, monkeypatch):
    [(entry, job)] = planned(order()).jobs.values()
    jobs.load_engine(entry.job, job)
    with monkeypatch.context() as timed:
        timed.delattr(supervisor, "_EngineChild")  # No loading is left to count as its speed.
        [first] = evaluated(order()).models
    second = evaluated(order(model=["tiny", "tiny:latest"], expected="other", overwrite=True))
    assert [model.seconds for model in second.models] == [first.seconds] * 2
    assert (second.rows, second.comparisons) == (6, [])
    assert "tiny:latest is the same version as tiny. It runs once." in warnings_logged

    with pytest.raises(JobConflictError, match="--labels"):
        planned(order(model=["tiny:small", "tiny"], labels=None))
    free = order(labels=None, max_tokens=1, overwrite=True)
    assert evaluated(free).models[0].cut_off == 4

    Path(first.output, "results.jsonl").write_text("")
    with pytest.raises(BadInputError, match="was edited"):
        evaluated(free)


def test_a_job_that_never_ran_gives_way_to_other_flags(order):
    planned(order(system="One"))
    [(_, job)] = planned(order(system="Two")).jobs.values()
    assert job.settings.system == "Two"


def test_a_moved_tag_counts_once_the_evaluation_has_finished(order, tiny_fp32, tiny_int8, tmp_path):
    params, old = order(store=str(tmp_path / "store")), publish(tmp_path / "store", tiny_fp32)
    planned(params)
    new = publish(tmp_path / "store", tiny_int8)
    assert evaluated(params).models[0].version == old.version
    assert list(planned(params).jobs) == [new.version]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": ["tiny", "tinny"]}, "tinny"),
        ({"expected": "truht"}, "no column 'truht'"),
        ({"labels": ["yes", "maybe"]}, "not among the labels"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(order, changes, message):
    with pytest.raises(BadInputError, match=message):
        planned(params := order(**changes))
    assert keys_in(params.output) == []


def test_a_folder_with_no_manifest_has_no_source(order, tiny_int8):
    with pytest.raises(BadInputError, match="its source is not known"):
        planned(order(model=str(tiny_int8), pytorch=True))


@pytest.mark.parametrize("name", [EVALUATION, PAGE])
def test_a_users_own_file_is_not_replaced(order, name):
    open_storage(order().output).write(name, b"{}")
    with pytest.raises(BadInputError, match="is not onnxmill's"):
        planned(order(overwrite=True))


def test_a_pattern_may_share_the_output_folder_unless_it_matches_the_scores(order, rows, tmp_path):
    for name in ("rows.json", "rows.jsonl"):
        shutil.copy(rows, tmp_path / name)
    stages.check_evaluation(order(input=f"{tmp_path}/*.jsonl", output=str(tmp_path)))
    with pytest.raises(BadInputError, match="would match the scores"):
        stages.check_evaluation(order(input=f"{tmp_path}/*.json", output=str(tmp_path)))


def test_pytorch_resumes_at_the_piece_that_it_lost(order, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_ROWS", 2)
    params, asked = order(pytorch=True), []
    plan = planned(params)
    [source] = plan.sources

    def answer(requests, progress):
        asked.append([request.messages[-1].content for request in requests])
        if len(asked) == 2:
            raise KeyboardInterrupt
        return [RequestError(prompt) for prompt in asked[-1]]

    pytorch = contextmanager(lambda: (yield answer))
    with pytest.raises(KeyboardInterrupt):
        stages.answer_with_source(params, plan, source, pytorch)
    stages.answer_with_source(params, plan, source, pytorch)
    assert asked == [PROMPTS[:1], PROMPTS[1:3], PROMPTS[1:3], [PROMPTS[3], "Ho"]]
    assert [answer.error for answer in source.read()] == ["The prompt is empty.", *PROMPTS, "Ho"]
    assert planned(order(pytorch=True, retry_errors=True)).sources[0].missing_pieces() == [0, 2, 4]


def test_what_format_1_stored_still_opens(order):
    params = order(pytorch=True, limit=3, overwrite=True)
    output = Path(shutil.copytree(FIXTURE, params.output))
    stored = Evaluation.decode((output / EVALUATION).read_bytes(), "", damaged=BadInputError())
    assert "could be chance" in as_text(stored)
    assert EvaluationFolder(params.output).versions_begun_with() == {"tiny": "0123456789abcdef"}

    [source] = planned(params).sources
    source.storage.upload("000000000.json", output / "pytorch-piece.json")
    assert [answer.text for answer in source.read()] == ["billing", "other", "billing"]

    (output / EVALUATION).write_text('{"format_version": 2}')
    with pytest.raises(BadInputError, match="Upgrade onnxmill"):
        planned(params)

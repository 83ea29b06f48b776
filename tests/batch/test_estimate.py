"""A dry run counts what the job would do, and writes nothing. Its accuracy is a benchmark's."""

import itertools

import pytest

import onnxmill
from onnxmill.batch.estimate import estimate_job
from onnxmill.batch.folder import JobConflictError
from onnxmill.engine import rehearsal
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.engine.runners.fused import FusedGraph
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.progress import TimeLeft, duration
from tests.support.jobs import changed, mixed_rows, order_for, run_job, write_rows
from tests.support.models import EOS, build, tiny_model
from tests.support.prefect_server import run_json


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(rehearsal, "_SECONDS_TIMED", 0)
    monkeypatch.setattr("onnxmill.batch.estimate.run_isolated", lambda f, *a, **kw: f(*a, **kw))


@pytest.mark.parametrize("kernels", ["onnxmill", "stock"])
def test_it_counts_what_the_job_then_does(tiny_fp32, tmp_path, kernels):
    rows = [*mixed_rows(60), {"prompt": "far too long " * 3000}, {"prompt": "Two", "n": 2}]
    source = write_rows(tmp_path / "in.jsonl", rows)
    order = order_for(source, tiny_fp32, tmp_path / "out", ignore_eos=True, kernels=kernels)
    estimate = estimate_job(order)
    assert not (tmp_path / "out").exists()

    summary = run_job(order)
    assert (estimate.rows, estimate.errors, estimate.kernels) == (62, summary.errors, kernels)
    assert estimate.prompt_tokens == summary.prompt_tokens
    assert estimate.completion_tokens == estimate.max_completion_tokens == summary.completion_tokens
    assert estimate.seconds > 0 and estimate.memory_bytes > 0 and estimate.rows_tried == 0

    again = estimate_job(order)
    assert (again.done, again.prompt_tokens, again.seconds) == (62, 0, 0)
    anew = estimate_job(changed(order, overwrite=True))
    assert (anew.done, anew.prompt_tokens) == (0, estimate.prompt_tokens)
    with pytest.raises(JobConflictError, match="--temperature"):
        estimate_job(changed(order, temperature=0.5))


def test_free_answers_get_their_length_from_a_sample(tiny_fp32, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Row {n}"} for n in range(1000)])
    ends_at_once = {"logit_bias": {EOS: 100}, "max_tokens": 50}
    estimate = estimate_job(order_for(source, tiny_fp32, tmp_path / "out", **ends_at_once))
    assert (estimate.completion_tokens, estimate.max_completion_tokens) == (1000, 50_000)
    assert "about 1,000 to write, going by 24 answers, and at most 50,000" in estimate.text()


def test_an_answer_cut_by_a_low_limit_is_not_taken_as_endless(tiny_fp32, tmp_path):
    """Each answer would end with its third token."""
    rows = [{"prompt": f"Row {n}", "max_tokens": (2, 50)[n % 2]} for n in range(100)]
    source, [letter] = (
        write_rows(tmp_path / "in.jsonl", rows),
        Tokenizer(tiny_fp32).encode("a", False),
    )
    order = order_for(source, tiny_fp32, tmp_path / "out", logit_bias={letter: 100}, stop="aaa")
    assert estimate_job(order).completion_tokens == 50 * 2 + 50 * 3


def test_the_time_is_that_of_the_calls_that_the_engine_would_make(tiny_fp32, monkeypatch):
    """On a clock by which a call takes 5 seconds, and one more for each token."""
    clock, run = [0], FusedGraph.run

    def timed(graph, cache, chunks, *rest):
        clock[0] += 5 + sum(len(chunk.tokens) for chunk in chunks)
        return run(graph, cache, chunks, *rest)

    monkeypatch.setattr(FusedGraph, "run", timed)
    monkeypatch.setattr(rehearsal.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(rehearsal, "_SECONDS_TIMED", 2000)
    model = Model(tiny_fp32, threads=1)
    bodies = [{"prompt": [9] * 200 + [20 + n] * 9, "max_tokens": 5 + n % 40} for n in range(200)]
    requests = [parse_request(body | {"ignore_eos": True}) for body in bodies]
    seconds = rehearsal.rehearse(model, requests).seconds
    spent, clock[0] = clock[0], 0
    model.generate(requests)
    assert seconds == pytest.approx(clock[0], rel=0.1)
    assert spent < clock[0] / 2


@pytest.mark.parametrize("kernels", ["onnxmill", "stock"])
def test_labels_on_a_model_with_states(tmp_path, kernels):
    model = build(tiny_model(tmp_path / "source", "LFM2-1.2B"), tmp_path / "model", "fp32")
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Row {n}"} for n in range(9)])
    order = order_for(source, model, tmp_path / "out", labels="x,y", kernels=kernels)
    assert estimate_job(order).max_completion_tokens == run_job(order).completion_tokens == 18


def test_the_command_needs_no_output(tiny_fp32, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", mixed_rows(3))
    assert run_json("generate", source, "--model", tiny_fp32, "--dry-run")["rows"] == 3


def test_the_flow_estimates_and_writes_nothing(tiny_fp32, tmp_path, prefect_api):
    source = write_rows(tmp_path / "in.jsonl", mixed_rows(3))
    estimate = onnxmill.generate(source, tiny_fp32, tmp_path / "out", dry_run=True)
    assert (type(estimate), estimate.rows) == (onnxmill.Estimate, 3)
    assert not (tmp_path / "out").exists()


def test_the_time_left_follows_this_runs_rate():
    left = TimeLeft(clock=itertools.count(step=10).__next__)
    updates = [("Answering", done, 1000) for done in (400, 400, 401, 420, 1000)]
    assert [left.text(*update) for update in updates] == ["", "", "", "5 min left", ""]
    assert left.text("Merging", 5, 9) == ""


def test_durations():
    assert list(map(duration, (0.4, 99, 3569, 3599, 90_000))) == [
        *("0 s", "99 s", "59 min", "1 h 00 min", "25 h 00 min")
    ]

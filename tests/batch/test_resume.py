"""Running the same command again does only the rest."""

import json
import os
from pathlib import Path

import pytest

from onnxmill.batch import runs, shards
from onnxmill.batch.folder import JobConflictError
from onnxmill.batch.merge import merge_job
from onnxmill.batch.parts import LostPartError
from onnxmill.batch.plan import plan_job
from onnxmill.batch.runs import working_on
from onnxmill.batch.shards import remaining_shards, run_shard
from onnxmill.batch.status import job_status
from onnxmill.batch.supervisor import Supervisor
from onnxmill.batch.workers import resident
from onnxmill.engine.model import Model
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.store import open_storage
from onnxmill.store.registry import Registry
from tests.support.jobs import (
    changed,
    keys_in,
    lines_of,
    mixed_rows,
    order_for,
    outcomes,
    publish,
    run_job,
    write_rows,
)
from tests.support.prefect_server import wait_until


@pytest.fixture
def order(prompts, tiny_int8, tmp_path):
    return order_for(prompts, tiny_int8, tmp_path / "out")


@pytest.fixture
def small(tiny_int8, tmp_path):
    return order_for(write_rows(tmp_path / "a.jsonl", mixed_rows(8)), tiny_int8, tmp_path / "out")


@pytest.fixture
def rows_run(monkeypatch):
    """The index of each row that is given to the engine."""
    seen, answer = [], Supervisor.answer

    def spy(self, rows, *rest):
        return answer(self, (seen.append(row[0]) or row for row in rows), *rest)

    monkeypatch.setattr(Supervisor, "answer", spy)
    return seen


def test_ctrl_c_saves_finished_rows_and_only_the_rest_is_run(order, undisturbed, rows_run):
    job, answers = plan_job(order), iter(range(10**9))

    def interrupt():
        if len(rows_run) and next(answers) > 200:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_shard(order, range(job.rows), stop=interrupt)
    status = job_status(order.output)
    assert status.state == "idle" and job.unreadable < status.done < 600
    assert status.errors == job.unreadable and status.seconds_left > 0

    rows_run.clear()
    run_job(changed(order, threads=2, memory="300MB"))
    assert len(rows_run) == 600 - status.done
    assert outcomes(order.output) == undisturbed

    rows_run.clear()
    written = Path(order.output, "summary.json").read_bytes()
    run_job(order)
    assert not rows_run and Path(order.output, "summary.json").read_bytes() == written


def test_status_tells_whether_anybody_is_working(small, monkeypatch):
    states = {}
    run_job(small, lambda activity, *_: states.update({activity: job_status(small.output).state}))
    assert states["Merging rows"] == "merging"

    def interrupt(activity, *_):
        if activity == "Reading rows":
            assert job_status(other.output).state == "planning"
            raise KeyboardInterrupt

    other = changed(small, output=f"{small.output}-2")
    with pytest.raises(KeyboardInterrupt):
        plan_job(other, interrupt)
    assert job_status(other.output).state == "idle"

    with working_on(other, plan_job(other)):
        assert job_status(other.output).state == "running"
        # From another machine, only its age tells that a heartbeat has stopped.
        monkeypatch.setattr(runs, "_machine", lambda: "elsewhere")
        assert job_status(other.output).state == "running"
        (beat,) = Path(other.output).glob("parts/runs/*")
        os.utime(beat, (0, 0))
        assert job_status(other.output).state == "idle"


def test_a_heartbeat_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "BEAT_SECONDS", 0.01)
    with runs.heartbeat(output := open_storage(tmp_path)):
        (beat,) = output.list()
        os.utime(tmp_path / beat.key, (0, 0))
        wait_until(lambda: runs.has_live_run(output), "the next beat")
    assert keys_in(tmp_path) == []


def test_rows_are_saved_while_the_engine_runs_on(order, monkeypatch):
    monkeypatch.setattr(shards, "SAVE_SECONDS", 0)
    saved = []
    run_job(changed(order, limit=30), lambda *_: saved.append(job_status(order.output).done))
    assert set(range(1, 31)) <= set(saved)


def test_answers_do_not_depend_on_shards_or_on_rows_done_twice(order, undisturbed):
    job = plan_job(order)
    run_shard(order, range(100, 130))
    planned = remaining_shards(order, job, workers=2)
    assert len(planned) == 8
    for shard in reversed(planned):
        run_shard(order, shard)
    for part in list(Path(order.output).glob("parts/*/answers/*.results.*")):
        block, kind, _, mask = part.name.split(".")
        part.with_name(f"{block}.{kind}.1-2.{mask}").write_bytes(part.read_bytes())
    assert job_status(order.output).done == 600
    merge_job(order, job)
    assert outcomes(order.output) == undisturbed


def test_a_job_keeps_its_model_version_when_the_tag_moves(small, tiny_int8, tiny_fp32, tmp_path):
    registry = Registry(store := str(tmp_path / "store"))
    first = publish(store, tiny_int8)
    order = changed(small, model="tiny", store=store)
    plan_job(order)
    second = publish(store, tiny_fp32)
    assert registry.resolve("tiny").version == second.version != first.version
    assert any("pins" in key for key in keys_in(store))
    with pytest.raises(JobConflictError, match=f"the model .was {first.ref}"):
        run_job(changed(order, model=second.ref))
    assert run_job(order).model_version == first.version
    assert not any("pins" in key for key in keys_in(store))
    assert run_job(changed(order, overwrite=True)).model_version == second.version


@pytest.mark.parametrize("finished", [False, True])
def test_a_change_is_refused_unless_overwrite(small, finished):
    (run_job if finished else plan_job)(changed(small, format="csv"))
    with pytest.raises(JobConflictError, match=r"--max-tokens \(was 6\).*--overwrite"):
        run_job(changed(small, max_tokens=7))
    with pytest.raises(JobConflictError, match="--limit"):
        run_job(changed(small, limit=2))
    write_rows(small.input, mixed_rows(3))
    with pytest.raises(JobConflictError, match="the input"):
        run_job(small)
    assert run_job(changed(small, overwrite=True)).rows == len(lines_of(small.output)) == 3
    assert keys_in(small.output) == ["errors.jsonl", "job.json", "results.jsonl", "summary.json"]


def test_an_interrupted_overwrite_resumes(small, rows_run):
    run_job(small)
    before = lines_of(small.output)
    plan_job(again := changed(small, overwrite=True))
    run_shard(again, range(5))
    assert lines_of(small.output) == before and job_status(small.output).done == 5
    rows_run.clear()
    run_job(again)
    assert rows_run == [5, 6, 7]


def test_a_trial_with_limit_grows_into_the_whole_job(order, undisturbed, rows_run):
    assert run_job(changed(order, limit=510)).rows == 510
    rows_run.clear()
    run_job(order)
    assert min(rows_run) == 510 and outcomes(order.output) == undisturbed
    rows_run.clear()
    assert "results.csv" in run_job(changed(order, format="csv")).files and not rows_run


@pytest.mark.parametrize("merged", [False, True])
def test_retry_errors_runs_only_the_error_rows(tmp_path, tiny_int8, rows_run, merged):
    rows = [{"prompt": "a"}, {"prompt": "b", "max_tokens": 1500, "stop": list("aeiou ")}, "bad"]
    order = order_for(write_rows(tmp_path / "a.jsonl", rows), tiny_int8, tmp_path / "out")
    starved = changed(order, memory=str(smallest_budget(tiny_int8, cache_tokens=100)))
    job = plan_job(starved)
    run_shard(starved, range(3))
    if merged:
        assert merge_job(starved, job).errors_by_kind["insufficient_memory"] == 1
    rows_run.clear()
    summary = run_job(changed(order, retry_errors=True))
    assert rows_run == [1] and summary.errors_by_kind == {"invalid_json_line": 1}
    assert [line["custom_id"] for line in lines_of(order.output)] == ["a.jsonl#1", "a.jsonl#2"]


def smallest_budget(artifact, cache_tokens):
    one, other = (Model(artifact, 1, size).limits.cache_tokens for size in (10**8, 2 * 10**8))
    return round(10**8 - (one - cache_tokens) * 10**8 / (other - one))


@pytest.mark.parametrize("kind", ["answers", "rows"])
def test_a_damaged_part_is_made_again(small, kind):
    plan_job(small)
    run_shard(small, range(5))
    (part,) = Path(small.output).glob(f"parts/*/{kind}/*")
    part.write_bytes(part.read_bytes()[:-5] + b"wrong")
    with pytest.raises(LostPartError, match="damaged"):
        run_job(small)
    assert run_job(changed(small, retry_errors=kind == "rows")).answered == 8


def test_deleted_results_are_made_again_and_a_newer_format_is_refused(small):
    run_job(small)
    Path(small.output, "results.jsonl").unlink()
    run_job(small)
    assert len(lines_of(small.output)) == 8
    Path(small.output, "job.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(BadInputError, match="Upgrade"):
        run_job(changed(small, overwrite=True))


def test_a_run_that_another_overtakes_ends_with_the_same_summary(small):
    job = plan_job(small)
    summary = run_job(small)
    run_shard(small, range(job.rows))
    assert merge_job(small, job) == summary and len(keys_in(small.output)) == 4
    run_job(changed(small, overwrite=True, seed=1))
    with pytest.raises(OnnxmillError, match="replaced"):
        merge_job(small, job)


# Loaded by the engine's process as it starts. It dies for real, as a fault in a kernel would.
SABOTAGE = """
import os, signal
from onnxmill.engine.model import Model

def run(self, pairs, run=Model.run, **options):
    def watched():
        for count, (index, request) in enumerate(pairs):
            if index == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if index == 5 and count > 0:
                raise MemoryError("only in company")
            yield index, request
    return run(self, watched(), **options)

Model.run = run
"""


def test_a_row_is_blamed_only_for_a_crash_that_it_causes_alone(small, undisturbed, monkeypatch):
    hook = Path(small.input).with_name("hook")
    hook.mkdir()
    (hook / "sitecustomize.py").write_text(SABOTAGE)
    resident.release()
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(hook), prepend=os.pathsep)
        summary = run_job(small)
    resident.release()
    assert summary.errors_by_kind == {"worker_crashed": 1}
    assert outcomes(small.output) == [
        *undisturbed[:2],
        *undisturbed[3:8],
        ("row-2", "worker_crashed"),
    ]
    run_job(changed(small, retry_errors=True))
    assert outcomes(small.output) == undisturbed[:8]

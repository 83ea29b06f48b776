"""A run deletes only what we wrote, and only once its replacement is ready."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from onnxmill.batch.folder import JobConflictError, JobFolder
from onnxmill.batch.merge import JobFailedError
from onnxmill.batch.plan import plan_job
from onnxmill.batch.shards import run_shard
from onnxmill.batch.status import job_status
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.store import AccessError, open_storage
from onnxmill.store.folder import FolderStorage
from onnxmill.store.registry import Registry
from onnxmill.store.s3 import S3Storage
from onnxmill.store.storage import Upload
from tests.support.jobs import changed, keys_in, order_for, publish, run_job, write_rows

ROWS = [{"id": number, "prompt": f"Say {number}"} for number in range(6)]
FINISHED = ["errors.jsonl", "job.json", "results.jsonl", "summary.json"]


@pytest.fixture
def order(tiny_int8, tmp_path):
    return order_for(write_rows(tmp_path / "a.jsonl", ROWS), tiny_int8, tmp_path / "out")


def contents(uri):
    storage = open_storage(uri)
    return {entry.key: storage.read(entry.key) for entry in storage.list()}


def kept(uri):
    return {Path(key).name: data for key, data in contents(uri).items() if key.startswith("kept/")}


def test_a_job_whose_model_was_pruned_keeps_its_results(any_uri, tiny_int8, tiny_fp32):
    first = publish(store := f"{any_uri}/store", tiny_int8)
    input = write_rows(f"{any_uri}/a.jsonl", [*ROWS, {"prompt": "x", "max_tokens": 10**9}])
    order = order_for(input, "tiny", f"{any_uri}/out", store=store, limit=7, format="csv")
    run_job(order)
    second, before = publish(store, tiny_fp32), contents(order.output)
    version = Registry(store).folder(first)
    for entry in list(version.list()):
        version.delete(entry.key)

    with pytest.raises(JobConflictError, match=f"began with {first.ref}.*pruned.*--overwrite"):
        run_job(changed(order, retry_errors=True))
    assert contents(order.output) == before
    assert "results.parquet" in run_job(changed(order, format="parquet")).files
    assert run_job(changed(order, overwrite=True)).model_version == second.version


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "interrupted"])
@pytest.mark.parametrize("fault", ["memory", "damaged model", "only errors", "bad input"])
def test_an_overwrite_that_fails_leaves_every_byte(order, tmp_path, finished, fault):
    order = changed(order, format="csv")
    if finished:
        run_job(order)
    else:
        plan_job(order)
        run_shard(order, range(3))
    before = contents(order.output)
    damaged = shutil.copytree(order.model, tmp_path / "damaged")
    (damaged / "engine.onnx").write_bytes(b"no graph")
    fields = {
        "memory": {"memory": "1kB", "seed": 1},
        "damaged model": {"model": str(damaged)},
        "only errors": {"max_tokens": 10**9},
        "bad input": {"input": write_rows(tmp_path / "b.csv", ["question", "Why?"])},
    }
    with pytest.raises(OnnxmillError):
        run_job(changed(order, overwrite=True, **fields[fault]))
    assert contents(order.output) == before
    assert run_job(order).answered == 6


def test_a_first_run_that_cannot_start_leaves_the_output_and_the_store_free(order, tmp_path):
    publish(store := str(tmp_path / "store"), Path(order.model))
    with pytest.raises(OnnxmillError, match=r"(?i)memory"):
        run_job(changed(order, model="tiny", store=store, memory="1kB"))
    assert keys_in(order.output) == [] and not any("pins" in key for key in keys_in(store))


def test_a_replacement_that_loses_a_race_leaves_nothing(order):
    run_job(order)
    folder, before = JobFolder(order.output), contents(order.output)
    rivals = [folder.job().model_copy(update={"revision": 1, "limit": limit}) for limit in (7, 8)]
    winner, loser = sorted(rivals, key=lambda job: job.key)
    assert folder.claim(winner) == folder.claim(loser) == winner
    folder.withdraw(winner)
    assert contents(order.output) == before


def test_a_replacement_with_too_many_errors_keeps_both_jobs(order, tmp_path):
    run_job(order)
    before = contents(order.output)
    other = write_rows(
        tmp_path / "b.jsonl", [{"prompt": "a"}, {"prompt": "b", "max_tokens": 10**9}]
    )
    again = changed(order, input=other, overwrite=True, max_error_rate=0)
    plan_job(again)
    run_shard(again, range(1))
    with pytest.raises(JobFailedError, match=r"1 context_length_exceeded.*untouched"):
        run_job(again)
    assert contents(order.output).items() > before.items()
    assert job_status(order.output).done == 2
    assert run_job(changed(again, max_error_rate=0.5)).rows == 2
    assert keys_in(order.output) == FINISHED


def test_a_replaced_job_keeps_its_pin_until_the_replacement_is_ready(order, tiny_fp32, tmp_path):
    def pinned():
        return {pin.version for pin in Registry(store).pins.of("tiny")}

    first = publish(store := str(tmp_path / "store"), Path(order.model))
    plan_job(order := changed(order, model="tiny", store=store))
    second = publish(store, tiny_fp32)
    with pytest.raises(OnnxmillError):
        run_job(changed(order, overwrite=True, memory="1kB"))
    assert pinned() == {first.version}
    plan_job(order := changed(order, overwrite=True))
    assert pinned() == {first.version, second.version}
    run_job(order)
    assert pinned() == set()


@pytest.mark.parametrize("table", ["csv", "parquet"])
@pytest.mark.parametrize("edited", [False, True], ids=["their own", "ours, edited"])
def test_a_users_table_is_never_lost(order, table, edited):
    run_job(changed(order, limit=2, format=table if edited else "jsonl"))
    theirs = Path(order.output, f"results.{table}")
    theirs.write_bytes(b"a week of labelling")
    before = contents(order.output)
    with pytest.raises(JobConflictError, match="was changed" if edited else "no job there made"):
        run_job(changed(order, format=table))
    assert contents(order.output) == before

    for fields in ({"limit": 3}, {}, {"retry_errors": True}, {"overwrite": True, "seed": 1}):
        run_job(changed(order, **fields))
        assert theirs.read_bytes() == b"a week of labelling"
    run_job(changed(order, overwrite=True, format=table))
    assert kept(order.output) == {theirs.name: b"a week of labelling"}


def test_our_table_stays_while_it_holds_the_current_answers(order):
    trial = changed(order, limit=2)
    run_job(changed(trial, format="csv"))
    run_job(changed(trial, format="parquet"))
    run_job(trial)
    assert {"results.csv", "results.parquet"} < set(keys_in(order.output))
    run_job(order)
    assert keys_in(order.output) == FINISHED


def test_edited_results_are_not_taken_for_answers(order):
    run_job(changed(order, limit=2))
    results = Path(order.output, "results.jsonl")
    results.write_text(results.read_text().replace("assistant", "reviewer"))
    with pytest.raises(JobConflictError, match=r"results\.jsonl, which was changed"):
        run_job(order)


def test_a_file_that_appears_during_the_run_is_kept(order):
    def drop_a_file(activity, *_):
        if activity == "Merging rows":
            write_rows(f"{order.output}/results.csv", ["mine"])

    run_job(changed(order, format="csv"), drop_a_file)
    assert kept(order.output) == {"results.csv": b"mine\n"}


@pytest.mark.parametrize("name", ["job.json", "summary.json", "results.jsonl"])
def test_another_tools_file_is_refused_or_with_overwrite_kept(order, name):
    write_rows(f"{order.output}/{name}", ['{"theirs": 1}'])
    with pytest.raises(JobConflictError, match=f"{name}.*--overwrite"):
        run_job(order)
    assert keys_in(order.output) == [name]
    assert run_job(changed(order, overwrite=True)).answered == 6
    assert kept(order.output) == {name: b'{"theirs": 1}\n'}
    assert job_status(order.output).state == "completed"


def test_a_merge_that_died_half_way_knows_its_own_files(order, monkeypatch):
    run_job(changed(order, limit=2, format="csv"))

    def die(*_):
        raise OnnxmillError("The lights went out.")

    with monkeypatch.context() as patch, pytest.raises(OnnxmillError, match="lights"):
        patch.setattr(JobFolder, "conclude", die)
        run_job(changed(order, format="csv"))
    assert run_job(changed(order, format="csv")).answered == 6
    assert keys_in(order.output) == sorted([*FINISHED, "results.csv"])


@pytest.mark.parametrize("link", ["file", "output", "in a folder", "hard"])
def test_the_input_is_safe_by_any_path(order, tmp_path, link):
    real = Path(write_rows(tmp_path / "out/results.csv", ["prompt", "Why?"]))
    (tmp_path / "in").mkdir()
    alias, output = tmp_path / "in/a.csv", real.parent
    if link == "output":
        (output := tmp_path / "elsewhere").symlink_to(real.parent)
        alias = real
    else:
        (alias.hardlink_to if link == "hard" else alias.symlink_to)(real)
    input = alias.parent if link == "in a folder" else alias
    with pytest.raises(BadInputError, match="write over its input"):
        run_job(changed(order, input=str(input), output=str(output), overwrite=True))
    assert contents(real.parent) == {"results.csv": b"prompt\nWhy?\n"}


def test_an_output_linked_into_the_input_is_refused(order, tmp_path):
    write_rows(tmp_path / "in/a.txt", ["one"])
    (tmp_path / "link").symlink_to(tmp_path / "in")
    with pytest.raises(BadInputError, match="inside the input"):
        run_job(changed(order, input=str(tmp_path / "in"), output=str(tmp_path / "link/out")))


def test_an_output_behind_a_link_of_the_input_is_refused(order, tmp_path):
    write_rows(tmp_path / "data/a.txt", ["one"])
    (tmp_path / "in").mkdir()
    (tmp_path / "in/data").symlink_to(tmp_path / "data")
    with pytest.raises(BadInputError, match="leads to the output"):
        run_job(changed(order, input=str(tmp_path / "in"), output=str(tmp_path / "data/out")))


@pytest.mark.parametrize("step", ["unfinished_uploads", "delete"])
def test_tidying_up_never_fails_a_finished_job(order, monkeypatch, warnings_logged, step):
    def deny(*_):
        raise AccessError("Access denied.")

    with monkeypatch.context() as patch:
        patch.setattr(FolderStorage, step, deny)
        assert run_job(order).answered == 6
    assert any("Access denied" in message for message in warnings_logged)
    run_job(order)
    assert keys_in(order.output) == FINISHED


def test_only_our_own_unfinished_uploads_are_aborted(s3_uri, monkeypatch):
    keys, aborted = ["results.jsonl", "results.ods", "errors.log", "parts/big.bin"], []
    uploads = [Upload(key, "1", datetime(2020, 1, 1, tzinfo=UTC)) for key in keys]
    monkeypatch.setattr(S3Storage, "unfinished_uploads", lambda _: uploads)
    monkeypatch.setattr(S3Storage, "abort", lambda _, upload: aborted.append(upload.key))
    JobFolder(s3_uri).abort_unfinished_writes()
    assert aborted == ["results.jsonl"]

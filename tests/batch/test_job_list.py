"""`onnxmill status` on a folder of jobs."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from onnxmill.batch.inbox import RejectedFilesError, answer_inbox
from onnxmill.batch.job_list import list_jobs
from onnxmill.batch.plan import plan_job
from onnxmill.batch.runs import heartbeat
from onnxmill.batch.status import job_status
from onnxmill.cli import status as command
from onnxmill.cli.main import app
from onnxmill.errors import BadInputError
from onnxmill.store import AccessError, open_storage
from onnxmill.store.folder import FolderStorage
from tests.batch.test_inbox import answer, folder_of, inbox_at
from tests.support.jobs import mixed_rows, order_for, run_job, write_rows


def status(*arguments):
    words = ["status", *map(str, arguments)]
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_int8):
    folder = tmp_path_factory.mktemp("finished")
    run_job(order_for(write_rows(folder / "in.jsonl", mixed_rows(2)), tiny_int8, folder / "out"))
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


def put(files, uri):
    for name, data in files.items():
        open_storage(uri).write(name, data)


def test_an_outbox_lists_jobs_in_every_state(any_uri, tiny_int8, finished):
    inbox = inbox_at(any_uri, tiny_int8)
    good = write_rows(f"{inbox.inbox}/may/good.txt", ["One?", "Two?"])
    write_rows(f"{inbox.inbox}/bad.csv", ["question", "Why?"])
    write_rows(f"{inbox.inbox}/errors.jsonl", ["no row is good"])
    with pytest.raises(RejectedFilesError):
        answer_inbox(inbox, answer)
    out = open_storage(inbox.outbox)
    for name in ("idle", "running"):
        plan_job(order_for(good, tiny_int8, out.uri(name)))
    put(finished | {"job.json": b"{"}, out.uri("torn"))
    out.write("notes/summary.json", b"{}")
    with heartbeat(out.child("running")), heartbeat(out.child("planning")):
        listed, text = json.loads(status(inbox.outbox, "--json")), status(inbox.outbox)
    jobs = {job.pop("name").split("/")[0]: job for job in listed["jobs"]}
    assert {name: job["state"] for name, job in jobs.items()} == {
        "bad.csv": "rejected",
        "errors.jsonl": "failed",
        "idle": "idle",
        "may": "completed",
        "planning": "planning",
        "running": "running",
        "torn": "unreadable",
    }
    assert jobs["may"] == json.loads(status(folder_of(inbox, "may/good.txt"), "--json"))
    assert "no column named" in jobs["bad.csv"]["reason"] and "job.json is damaged" in text
    assert len(text.splitlines()) == len(jobs) + 2 and "2 of 2" in text and "0 of 2" in text


def test_a_finished_job_costs_two_requests(faulty_s3, s3_uri, finished):
    for number in range(5):
        put(finished, f"{s3_uri}/{number}")
    faulty_s3.requests.clear()
    jobs = list_jobs(s3_uri)
    assert len(faulty_s3.requests) == 1 + 2 * 5
    assert jobs["3"] == job_status(f"{s3_uri}/3")


def test_a_folder_that_is_closed_to_us_hides_no_other(tmp_path, finished, monkeypatch):
    for name in ("a/closed", "a/open", "b\n\x1b[2J"):
        put(finished, tmp_path / name)
    names = FolderStorage._names

    def names_unless_closed(self, folder):  # Permissions would not stop root.
        if (self.root / folder).name == "closed":
            raise AccessError("Permission denied.")
        return names(self, folder)

    monkeypatch.setattr(FolderStorage, "_names", names_unless_closed)
    rows = [line.split()[:2] for line in status(tmp_path).splitlines()[1:-1]]
    assert rows == [
        ["a/closed", "unreadable"],
        ["a/open", "completed"],
        [r"b\n\x1b[2J", "completed"],
    ]


def test_watching_lasts_until_every_job_has_ended(tmp_path, tiny_int8, finished, monkeypatch):
    put(finished, tmp_path / "out/a")
    order = order_for(write_rows(tmp_path / "in.txt", ["Hi"]), tiny_int8, tmp_path / "out/b")
    plan_job(order)
    monkeypatch.setattr(command, "time", SimpleNamespace(sleep=lambda _: run_job(order)))
    assert json.loads(status(tmp_path / "out", "--watch", "--json"))["states"] == {"completed": 2}


def test_a_folder_without_jobs_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("Nothing here.")
    with pytest.raises(BadInputError, match="There is no job"):
        status(tmp_path)

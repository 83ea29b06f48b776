"""A watched folder or prefix."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onnxmill.batch import inbox as inbox_module
from onnxmill.batch.folder import JobFolder
from onnxmill.batch.inbox import RejectedFilesError, answer_inbox
from onnxmill.batch.inbox_config import Inbox, InboxConfig
from onnxmill.batch.shards import answer_here, run_shard
from onnxmill.config.job import JobSettings
from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.store import open_storage
from tests.support.jobs import keys_in, lines_of, mixed_rows, outcomes, publish, write_rows
from tests.support.prefect_server import wait_until


def inbox_at(root, model, **fields):
    places = {"inbox": f"{root}/in", "outbox": f"{root}/out"}
    return Inbox(
        **places, model=str(model), threads=1, defaults=JobSettings(max_tokens=6), **fields
    )


def answer(order, job, stop):
    answer_here(order, job, stop=stop)


def folder_of(inbox, key):
    digest = hashlib.sha256(open_storage(inbox.inbox).read(key)).hexdigest()
    return f"{inbox.outbox}/{key}/{digest[:16]}"


def test_each_new_or_changed_file_runs_once(any_uri, tiny_int8, tiny_fp32):
    publish(store := f"{any_uri}/store", tiny_int8)
    inbox = inbox_at(any_uri, "tiny", store=store)
    files, key = open_storage(inbox.inbox), "May's list/naïve 問 #1+%20.txt"
    files.write(key, b"one\ntwo\n")
    files.write(".DS_Store", b"\0")
    assert answer_inbox(inbox, answer) == {"answered": 1}
    first = folder_of(inbox, key)
    assert len(lines_of(first)) == 2

    publish(store, tiny_fp32)
    assert answer_inbox(inbox, answer) == {}
    files.write(key, b"one\ntwo\n")
    assert "answered" not in answer_inbox(inbox, answer)
    files.write(key, b"three\n")
    assert answer_inbox(inbox, answer) == {"answered": 1}
    assert (len(lines_of(first)), len(lines_of(folder_of(inbox, key)))) == (2, 1)


def test_a_bad_file_gets_a_report_and_waits_until_it_changes(tmp_path, tiny_int8):
    inbox = inbox_at(tmp_path, tiny_int8)
    write_rows(f"{inbox.inbox}/a.csv", ["question", "Why?"])
    write_rows(f"{inbox.inbox}/b.jsonl", ["no row is good"])
    write_rows(f"{inbox.inbox}/c.txt", ["a good file, and the largest"])
    with pytest.raises(
        RejectedFilesError, match=r"(?s)answered: 1.*rejected.*: 2.*a\.csv.*b\.json"
    ):
        answer_inbox(inbox, answer)
    for key, cause in (("a.csv", "no column named"), ("b.jsonl", "No row was answered")):
        assert cause in json.loads(open_storage(folder_of(inbox, key)).read("error.json"))["error"]
    assert answer_inbox(inbox, answer) == {}
    write_rows(f"{inbox.inbox}/a.csv", ["prompt", "Why?"])
    assert answer_inbox(inbox, answer) == {"answered": 1}


@pytest.mark.parametrize("marked_by_0_2_0", [False, True])
def test_rejected_files_run_once_the_settings_are_mended(tmp_path, tiny_int8, marked_by_0_2_0):
    inbox = inbox_at(tmp_path, tiny_int8, max_error_rate=0)
    write_rows(f"{inbox.inbox}/column.csv", ["question", "Why?"])
    write_rows(f"{inbox.inbox}/rows.jsonl", [{"question": "Why?"}])
    write_rows(f"{inbox.inbox}/rate.jsonl", [{"prompt": "a", "question": "Why?"}, "bad"])
    with pytest.raises(RejectedFilesError):
        answer_inbox(inbox, answer)
    for entry in open_storage(inbox.inbox).list() if marked_by_0_2_0 else ():
        (marker,) = Path(folder_of(inbox, entry.key)).glob(".rejected-*")
        marker.rename(marker.with_name(inbox_module._seen_name(entry)))

    inbox = inbox.model_copy(
        update={"defaults": JobSettings(max_tokens=6, prompt_column="question")}
    )
    with pytest.raises(RejectedFilesError, match=r"(?s)answered: 2.*rate\.jsonl"):
        answer_inbox(inbox, answer)
    inbox = inbox.model_copy(update={"max_error_rate": 0.5})
    assert answer_inbox(inbox, answer) == {"answered": 1}
    assert answer_inbox(inbox, answer) == {}
    assert not [key for key in keys_in(inbox.outbox) if re.search(r"error\.|reject|parts", key)]


def test_error_rows_run_again_at_each_change_of_the_settings(tmp_path, tiny_int8):
    inbox = inbox_at(tmp_path, tiny_int8, max_error_rate=0)
    write_rows(f"{inbox.inbox}/a.jsonl", [{"prompt": "a"}, {"prompt": "b", "max_tokens": 10**9}])
    waiting = []

    def counting(order, job, stop):
        waiting.append(job.rows - JobFolder(order.output).parts(job).ledger().done)
        run_shard(order, range(1))  # or the error would stop the job with nothing to show
        answer(order, job, stop)

    for change in ({}, {"defaults": JobSettings(max_tokens=5)}, {"memory": "2GB"}):
        inbox = inbox.model_copy(update=change)
        with pytest.raises(RejectedFilesError):
            answer_inbox(inbox, counting)
    assert waiting == [2, 2, 1]


def test_a_link_to_the_outbox_is_refused(tmp_path, tiny_int8):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/answers").symlink_to(tmp_path / "out")
    with pytest.raises(BadInputError, match="answers would be read as prompts"):
        answer_inbox(inbox_at(tmp_path, tiny_int8), answer)


def test_a_linked_folder_is_watched_too(tmp_path, tiny_int8):
    write_rows(tmp_path / "elsewhere/a.txt", ["one"])
    (tmp_path / "in").mkdir()
    (tmp_path / "in/team").symlink_to(tmp_path / "elsewhere")
    assert answer_inbox(inbox_at(tmp_path, tiny_int8), answer) == {"answered": 1}


def test_one_fault_in_many_files_is_told_once(tmp_path, tiny_int8, warnings_logged):
    inbox = inbox_at(tmp_path, tiny_int8)
    for number in range(40):
        write_rows(f"{inbox.inbox}/{number}.csv", ["question", f"Why {number}?"])
    with pytest.raises(RejectedFilesError, match=" 40, ") as rejection:
        answer_inbox(inbox, answer)
    assert str(rejection.value).count("no column named") == len(warnings_logged) == 1


@pytest.mark.parametrize("fault", [PassingFaultError, OnnxmillError])
def test_a_fault_that_is_not_the_files_is_tried_again(tmp_path, tiny_int8, fault):
    inbox = inbox_at(tmp_path, tiny_int8)
    write_rows(f"{inbox.inbox}/a.txt", ["one"])

    def broken(*_):
        raise fault("The lights went out.")

    with pytest.raises(fault, match="lights"):
        answer_inbox(inbox, broken)
    with pytest.raises(BadInputError, match="no folder"):
        answer_inbox(inbox_at(tmp_path, tmp_path / "no-model"), answer)
    other_defaults = inbox.model_copy(update={"defaults": JobSettings(max_tokens=1)})
    assert answer_inbox(other_defaults, answer) == {"answered": 1}


def test_small_files_do_not_wait_behind_a_large_one(tmp_path, tiny_int8, undisturbed, monkeypatch):
    monkeypatch.setattr(inbox_module, "TURN_SECONDS", 0)
    inbox, turns = inbox_at(tmp_path, tiny_int8), []
    write_rows(f"{inbox.inbox}/a-large.jsonl", mixed_rows(600))
    write_rows(f"{inbox.inbox}/b-small.txt", ["early"])

    def answer_as_a_file_arrives(order, job, stop):
        turns.append(order.input.rpartition("/")[2])
        if len(turns) == 2:
            write_rows(f"{inbox.inbox}/c-small.txt", ["late"])
            wait_until(stop, "the turn to end")
        answer(order, job, stop)

    assert answer_inbox(inbox, answer_as_a_file_arrives) == {"answered": 3}
    assert turns == ["b-small.txt", "a-large.jsonl", "c-small.txt", "a-large.jsonl"]
    assert outcomes(folder_of(inbox, "a-large.jsonl")) == undisturbed


def test_overlapping_runs_do_no_harm(tmp_path, tiny_int8, undisturbed):
    inbox = inbox_at(tmp_path, tiny_int8)
    for count in range(1, 9):
        write_rows(f"{inbox.inbox}/{count}.jsonl", mixed_rows(count))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: answer_inbox(inbox, answer), range(3)))
    for count in range(1, 9):
        assert outcomes(folder_of(inbox, f"{count}.jsonl")) == undisturbed[:count]
    assert not any("parts" in key for key in keys_in(inbox.outbox))


def test_a_new_file_is_found_among_over_a_thousand(s3_uri, tiny_int8):
    inbox = inbox_at(s3_uri, tiny_int8)
    files, outbox = open_storage(inbox.inbox), open_storage(inbox.outbox)
    for number in range(1010):
        files.write(f"{number:04}.txt", b"old")
    for entry in files.list():
        outbox.write(f"{entry.key}/hash/{inbox_module._seen_name(entry)}", b"")
    files.write("last.txt", b"new")
    assert answer_inbox(inbox, answer) == {"answered": 1}


def test_the_yaml_file(tmp_path):
    path = tmp_path / "nightly.yaml"
    text = "inbox: in\noutbox: s3://team/out\nmodel: tiny\nschedule: {interval: 60}\n"
    path.write_text(text + "defaults: {max_tokens: 5, stop: ['1']}")
    config = InboxConfig.load(path)
    assert (config.name, config.schedule.interval) == ("nightly", 60)
    assert config.parameters() == {
        "inbox": str(tmp_path / "in"),
        "outbox": "s3://team/out",
        "model": "tiny",
        "defaults": {"max_tokens": 5, "stop": ["1"]},
    }
    path.write_text(text.replace("tiny", "./pulled"))
    assert InboxConfig.load(path).model == str(tmp_path / "pulled")
    for mistake, cause in (
        (text + "defaults: {response_format: {type: object}}", "must be JSON text"),
        (text + "defaults:\n  template: {text}", "put it in single quotes"),
        (text + "memory: lots", "not a size"),
        (text + "scheduler: tcp://127.0.0.1:1", "cannot see the inbox"),
        (text + "defaults: {max_token: 5}", "Did you mean `max_tokens`"),
        (text + "defaults: {temperature: 5}", "temperature"),
        (text.replace("s3://team/out", "in/out"), "inside its inbox"),
        (text.replace("inbox: in", "inbox: s3://team/"), "inside its inbox"),
    ):
        path.write_text(mistake)
        with pytest.raises(BadInputError, match=f"nightly.yaml.*{cause}"):
            InboxConfig.load(path)

"""What a job writes, and when it fails."""

import csv
import json

import pyarrow.parquet
import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion

from onnxmill.batch.merge import JobFailedError
from onnxmill.batch.status import job_status
from onnxmill.engine.model import Model
from onnxmill.errors import BadInputError
from tests.support.jobs import (
    keys_in,
    lines_of,
    mixed_rows,
    order_for,
    outcomes,
    run_job,
    write_rows,
)

TOO_LONG = {"prompt": "x", "max_tokens": 10**9}


def openai_line(id, url, **body):
    return {"custom_id": id, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}


def test_lines_are_openais_and_the_summary_counts_them(any_uri, tiny_int8):
    messages = [{"role": "user", "content": "Hi"}]
    rows = [
        openai_line("chat", "/v1/chat/completions", messages=messages, n=2, logprobs=True),
        "not json",
        openai_line("text", "/v1/completions", prompt="Hi", logprobs=2),
        TOO_LONG,
        {"id": "chat", "prompt": "again"},
        {"prompt": "Hi"},
    ]
    input, output = write_rows(f"{any_uri}/in put.jsonl", rows), f"{any_uri}/out"
    summary = run_job(order_for(input, tiny_int8, output, ignore_eos=True))

    assert keys_in(output) == ["errors.jsonl", "job.json", "results.jsonl", "summary.json"]
    results = lines_of(output)
    assert [line["custom_id"] for line in results] == ["chat", "text", "in put.jsonl#6"]
    assert all(r["error"] is None and r["response"]["status_code"] == 200 for r in results)
    chat, text, simple = (line["response"]["body"] for line in results)
    assert len(ChatCompletion.model_validate(chat).choices) == 2
    assert len(Completion.model_validate(text).choices[0].logprobs.tokens) == 6
    (alone,) = Model(tiny_int8, threads=1).generate("Hi", max_tokens=6, ignore_eos=True)
    assert ChatCompletion.model_validate(simple).choices[0].message.content == alone.text

    errors = [line["response"]["body"]["error"] for line in lines_of(output, "errors.jsonl")]
    assert [error["line"] for error in errors] == [2, 4, 5]
    assert ErrorObject.model_validate(errors[2]).message.startswith("in put.jsonl, line 5: ")
    assert summary.errors_by_kind == dict.fromkeys(
        ["invalid_json_line", "context_length_exceeded", "duplicate_custom_id"], 1
    )
    assert (summary.rows, summary.answered, summary.errors) == (6, 3, 3)
    assert (summary.cut_off_by_length, summary.completion_tokens) == (4, 24)
    assert summary.prompt_tokens == sum(b["usage"]["prompt_tokens"] for b in (chat, text, simple))
    assert summary.tokens_per_second > 0 and summary.model_version in chat["model"]
    assert (job_status(output).state, job_status(output).done) == ("completed", 6)


def test_another_model_in_the_rows_gets_one_warning(tmp_path, tiny_int8, warnings_logged):
    rows = [openai_line(id, "/v1/completions", prompt="Hi") for id in "abc"]
    run_job(order_for(write_rows(tmp_path / "a.jsonl", rows), tiny_int8, tmp_path / "out"))
    assert sum("gpt-4o" in message for message in warnings_logged) == 1


def test_a_sampled_answer_follows_from_the_seed_and_the_id(tmp_path, tiny_int8, undisturbed):
    def answers(name, rows, **options):
        input = write_rows(tmp_path / f"{name}.jsonl", rows)
        run_job(order_for(input, tiny_int8, tmp_path / name, **options))
        return dict(outcomes(tmp_path / name))

    sampled = mixed_rows(40)[1::2][::-1]
    expected = {row["id"]: dict(undisturbed)[row["id"]] for row in sampled}
    assert answers("reversed", sampled) == expected
    assert answers("reseeded", sampled, seed=1) != expected
    twins = answers("twins", [{"prompt": "Hi", "temperature": 2}] * 2)
    assert twins["twins.jsonl#1"] != twins["twins.jsonl#2"]


def test_csv_has_the_users_columns_and_no_formula(tmp_path, tiny_int8):
    table = 'id,prompt,=note,answer\n007,=1+1,-5,@x\n8,,"a;=b", +cmd\n'
    (tmp_path / "a.csv").write_text(table)
    options = {"format": "csv", "raw": True, "echo": True}
    run_job(order_for(tmp_path / "a.csv", tiny_int8, tmp_path / "out", **options))
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig", newline="") as file:
        header, good, bad = csv.reader(file)
    assert header == ["id", "prompt", "'=note", "answer", "model_answer", "finish_reason", "error"]
    answer = dict(outcomes(tmp_path / "out"))["007"][0]
    assert good == ["007", "'=1+1", "-5", "'@x", "'" + answer["text"], answer["finish_reason"], ""]
    assert bad == ["8", "", "a;=b", "' +cmd", "", "", "a.csv, line 3: The prompt is empty."]


def test_parquet_keeps_the_types_of_the_users_columns(tmp_path, tiny_int8):
    rows = [
        {"prompt": "a", "count": 1, "score": 1, "tags": ["x"], "n": 2},
        {"prompt": "b", "count": None, "score": 0.5, "ok": True},
    ]
    input = write_rows(tmp_path / "a.jsonl", rows)
    run_job(order_for(input, tiny_int8, tmp_path / "out", format="parquet", temperature=1))
    table = pyarrow.parquet.read_table(tmp_path / "out/results.parquet").to_pydict()
    assert (table["count"], table["score"], table["ok"]) == ([1, None], [1.0, 0.5], [None, True])
    assert (table["tags"], table["custom_id"]) == (['["x"]', None], ["a.jsonl#1", "a.jsonl#2"])
    first, second = ([c["message"]["content"] for c in cs] for _, cs in outcomes(tmp_path / "out"))
    assert (table["answer"], table["answer_2"]) == ([first[0], second[0]], [first[1], None])


def test_too_many_errors_stop_the_job_early_and_its_work_is_kept(tmp_path, tiny_int8):
    rows = [TOO_LONG if i % 5 == 4 else {"prompt": "a", "max_tokens": 1} for i in range(3000)]
    rows[:1500] = [{"prompt": "a", "max_tokens": 1}] * 1500
    order = order_for(write_rows(tmp_path / "a.jsonl", rows), tiny_int8, tmp_path / "out")
    with pytest.raises(JobFailedError, match=r"--max-error-rate 0\.05.*line 1505.*errors\.jsonl"):
        run_job(order)
    status, kept = job_status(order.output), lines_of(order.output)
    assert status.state == "failed" and 0 < len(kept) < status.done < 3000

    summary = run_job(order.model_copy(update={"max_error_rate": 0.5}))
    assert (summary.status, summary.answered, summary.errors) == ("completed", 2700, 300)


@pytest.mark.parametrize(
    ("good", "bad", "rate", "fails"),
    [
        (1, 3, 0.05, False),  # too few rows to judge
        (3, 1, 0, True),
        (0, 3, 1, True),
        (190, 10, 0.05, False),  # all at the start, yet no more than allowed
        (189, 11, 0.05, True),
    ],
)
@pytest.mark.parametrize("bad_row", [TOO_LONG, "not json"], ids=["too long", "unreadable"])
def test_when_errors_fail_a_job(tmp_path, tiny_int8, good, bad, rate, fails, bad_row):
    input = write_rows(tmp_path / "a.jsonl", [bad_row] * bad + [{"prompt": "a"}] * good)
    order = order_for(input, tiny_int8, tmp_path / "out", max_error_rate=rate, max_tokens=1)
    if fails:
        with pytest.raises(JobFailedError):
            run_job(order)
    else:
        assert run_job(order).answered == good
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["status"] == "failed", summary["errors"]) == (fails, bad)


def test_an_unreadable_input_leaves_the_output_free(tmp_path, tiny_int8):
    order = order_for(tmp_path / "a.csv", tiny_int8, tmp_path / "out")
    for content in ("prompt\n", "prompt\n" + "fine\n" * 600 + '"never closed\nmore\n'):
        (tmp_path / "a.csv").write_text(content)
        with pytest.raises(BadInputError, match=r"no rows|line 602"):
            run_job(order)
        assert keys_in(order.output) == []


def test_the_users_own_files_are_safe(tmp_path, tiny_int8):
    input = write_rows(tmp_path / "in/a.jsonl", [{"id": "../../x", "prompt": "a"}])
    with pytest.raises(BadInputError, match="inside the input"):
        run_job(order_for(tmp_path / "in", tiny_int8, tmp_path / "in/out"))
    theirs = write_rows(tmp_path / "old/results.jsonl", [{"prompt": "a"}])
    with pytest.raises(BadInputError, match="no job there made"):
        run_job(order_for(input, tiny_int8, tmp_path / "old"))
    with pytest.raises(BadInputError, match="write over"):
        run_job(order_for(theirs, tiny_int8, tmp_path / "old", overwrite=True))
    write_rows(tmp_path / "in/parts/list.txt", ["mine"])
    run_job(order_for(input, tiny_int8, tmp_path / "in"))
    assert {"a.jsonl", "parts/list.txt"} < set(keys_in(tmp_path / "in"))

"""Results in the form that their input had."""

import csv
import io
import json
import zipfile
from datetime import date, datetime
from decimal import Decimal
from functools import partial

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from onnxmill.batch import blocks, plan, survey
from onnxmill.batch.folder import JobFolder
from onnxmill.batch.inbox import answer_inbox
from onnxmill.batch.inbox_config import Inbox
from onnxmill.batch.job import JobIdentity
from onnxmill.batch.lines import OutputLine, line_formatter
from onnxmill.batch.merge import JobFailedError, merge_job
from onnxmill.batch.shards import answer_here, run_shard
from onnxmill.engine.completion import Choice, Completion, Usage
from onnxmill.engine.request import parse_request
from onnxmill.errors import BadInputError
from onnxmill.prompts.readers import arrow_rows
from onnxmill.prompts.rows import PromptRow
from onnxmill.store.manifest import Validation
from tests.support import jobs
from tests.support.jobs import changed, keys_in, lines_of, order_for, run_job, write_rows
from tests.support.prompt_files import (
    arrow,
    labelled,
    parquet,
    rows_when_saved,
    saved_dataset_dict,
    workbook,
    write_files,
)


@pytest.fixture
def order(tmp_path, tiny_int8):
    def make(files, **options):
        input = write_files(tmp_path / "in", files)
        return order_for(input, tiny_int8, tmp_path / "out", **{"max_tokens": 1} | options)

    return make


def answered_with(order, choices):
    """Finishes a job with made-up answers, which a random model would never give."""
    job = plan.plan_job(order)
    parts, lines = JobFolder(order.output).parts(job), []
    blank = Completion([Choice(0, "", [], "stop")], Usage(1, 1), chat=True)
    for index, (row, choice) in enumerate(zip(parts.read_rows(0), choices, strict=True)):
        line = line_formatter(job).result(index, PromptRow.model_validate_json(row), blank).line
        (parsed := json.loads(line))["response"]["body"]["choices"][0] |= choice
        lines.append(OutputLine(index, True, f"{json.dumps(parsed)}\n".encode()))
    parts.write_answers(0, 0, lines)
    return merge_job(order, job)


def saying(content, finish_reason="stop", **rest):
    return {"message": {"content": content, **rest}, "finish_reason": finish_reason}


def table_of(order):
    return pyarrow.parquet.read_table(f"{order.output}/results.parquet")


def test_lines_have_the_users_columns_whatever_the_format(order):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    rows = [
        {"prompt": "a", "error": "mine", "tags": ["x"]},
        {"custom_id": "b", "method": "POST", "body": body},
        {"custom_id": "c", "method": "POST", "body": body, "team": 7},
        {"prompt": "", "score": float("nan")},
    ]
    job = order({"a.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    run_job(changed(job, limit=1, format="xlsx"))
    run_job(job)
    results = lines_of(job.output)
    assert [line.get("columns") for line in results] == [rows[0], None, {"team": 7}]
    assert results[0]["error"] is None
    assert lines_of(job.output, "errors.jsonl")[0]["columns"] == {"prompt": "", "score": None}
    run_job(changed(job, format="csv", retry_errors=True))
    assert lines_of(job.output) == results


@pytest.mark.parametrize("separator", ";\t")
def test_a_csv_keeps_its_separator(order, separator):
    job = order({"a.csv": f"key{separator}prompt\n007{separator}a,b".encode()}, format="csv")
    run_job(changed(job, id_column="key"))
    with open(f"{job.output}/results.csv", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        header, row = csv.reader(file, delimiter=separator)
    assert (header, row[:2]) == (
        ["key", "prompt", "answer", "finish_reason", "error"],
        ["007", "a,b"],
    )


def test_parquet_keeps_every_type_across_blocks_and_files(order, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 4)
    cells = {
        "int32": (7, pyarrow.int32()),
        "big": (2**64 - 1, pyarrow.uint64()),
        "nanos": (1_700_000_000_123_456_789, pyarrow.timestamp("ns", "Europe/Paris")),
        "day": (date(2026, 1, 2), None),
        "took": (5, pyarrow.duration("ms")),
        "price": (Decimal("1.50"), pyarrow.decimal128(8, 2)),
        "infinite": (float("inf"), pyarrow.float32()),
        "bytes": (b"\xff", None),
        "tags": (["x", "x"], None),
        "turns": ([{"by": "a", "at": 1}] * 2, None),
        "counts": ([("a", 1), ("b", 2)], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "vector": ([1, 2], pyarrow.list_(pyarrow.float32(), 2)),
        "kind": ("x", pyarrow.dictionary(pyarrow.int32(), pyarrow.string())),
    }
    columns = {
        name: pyarrow.array([cell, None, cell], kind) for name, (cell, kind) in cells.items()
    }
    given = pyarrow.table({"prompt": ["a", "", "c"], **columns})
    files = {"a.parquet": parquet(given), "b.csv": b"prompt\nd\ne", "c.arrow": arrow(given)}
    run_job(job := order(files, format="parquet"))
    table = table_of(job)
    assert table["prompt"].to_pylist() == ["a", "", "c", "d", "e", "a", "", "c"]
    for name, column in columns.items():
        expected = pyarrow.chunked_array([column, pyarrow.nulls(2, column.type), column])
        assert table[name].type == column.type
        assert table[name].equals(expected) or table[name].to_pylist() == expected.to_pylist()


def test_text_as_polars_writes_it_is_weighed_and_stored_by_the_row(order, monkeypatch):
    monkeypatch.setattr(arrow_rows, "_ORDINARY_ROW_BYTES", 10)
    monkeypatch.setattr(arrow_rows, "MAX_ROW_CHARACTERS", 200)
    view, texts = pyarrow.string_view(), ["a text too long to lie in its view", None, "x" * 999]
    given = {
        "prompt": pyarrow.array("abc", view),
        "text": pyarrow.array(texts, view),
        "kind": pyarrow.DictionaryArray.from_arrays([0, 1, 0], pyarrow.array("uv", view)),
        "turns": pyarrow.array(
            [[{"by": texts[0]}], [], None], pyarrow.large_list(pyarrow.struct({"by": view}))
        ),
    }
    run_job(job := order({"a.arrow": arrow(pyarrow.table(given))}, format="parquet"))
    table = table_of(job)
    assert table.select(list(given)).to_pylist()[:2] == pyarrow.table(given).to_pylist()[:2]
    assert "_view" not in str(table.schema)
    assert [error is None for error in table["error"].to_pylist()] == [True, True, False]


def test_a_workbooks_dates_stay_dates_beside_a_bad_cell(order, tmp_path):
    book = openpyxl.Workbook()
    for row in (["prompt", "day"], ["a", date(2026, 2, 1)], ["#N/A", date(2026, 2, 2)]):
        book.active.append(row)
    book.active["B2"].number_format = "mm-dd-yy"  # the built-in 14, shown as each country does
    book.save(buffer := io.BytesIO())
    run_job(job := order({"a.xlsx": buffer.getvalue()}, format="parquet"))
    assert table_of(job)["day"].to_pylist() == [date(2026, 2, 1), date(2026, 2, 2)]
    run_job(changed(job, format="xlsx"))
    with zipfile.ZipFile(tmp_path / "out/results.xlsx") as archive:
        assert b'<xf numFmtId="14"' in archive.read("xl/styles.xml")


def test_a_failed_jobs_parquet_has_the_right_cells_of_its_finished_rows(order):
    one = {"prompt": ["a", "", "b", ""], "n": pyarrow.array(range(4), "int8"), "x": [1] * 4}
    other = {"prompt": [""], "x": ["text"]}
    files = {"a.parquet": parquet(one), "b.parquet": parquet(other)}
    with pytest.raises(JobFailedError):
        run_job(job := order(files, format="parquet", max_error_rate=0))
    table = table_of(job)
    assert (table["n"].to_pylist(), table["n"].type) == ([1, 3, None], pyarrow.int8())
    assert table["x"].to_pylist() == ["1", "1", "text"]


def test_a_workbook_comes_back_with_text_as_text_and_numbers_as_they_were(order, tmp_path):
    texts = ["=1+1", "007", "1" * 20, "https://example.com", "{=A1}", "<r>a</r>", " \x07\r_x0041_"]
    answers = [*texts[:-1], "_x0041_x0042_x0043\x01\uffff"]
    rows = [[text, date(2026, 2, 1), (0.125, "0.0%"), 3, True] for text in texts]
    job = order(
        {"a.xlsx": workbook([["prompt", "=day", "share", "n", "ok"], *rows])}, format="xlsx"
    )
    answered_with(job, map(saying, answers))
    written = (tmp_path / "out/results.xlsx").read_bytes()
    header, *back = openpyxl.load_workbook(tmp_path / "out/results.xlsx").active.rows
    assert [cell.value for cell in header][:6] == ["prompt", "=day", "share", "n", "ok", "answer"]
    assert {"".join(cell.data_type for cell in row[:6]) for row in back} == {"sdnnbs"}
    assert [(cell.value, cell.number_format) for cell in back[0][1:3]] == [
        (datetime(2026, 2, 1), "dd/mm/yyyy"),
        (0.125, "0.0%"),
    ]
    again = rows_when_saved(tmp_path, "again.xlsx", written)
    assert [row.columns["prompt"] for row in again] == texts
    assert [row.columns["answer"] for row in again] == answers

    run_job(changed(job, format="parquet"))
    assert table_of(job)["=day"].to_pylist()[0] == date(2026, 2, 1)
    run_job(job)
    assert (tmp_path / "out/results.xlsx").read_bytes() == written


def test_excels_limits_lose_nothing(order, tmp_path, monkeypatch):
    given = {"prompt": ["a", "b"], "big": [2**60, 1], "day": [date(1850, 1, 1), date(2026, 1, 1)]}
    given["price"] = [Decimal("123456789012345678.25"), Decimal("1.50")]
    job, long = order({"a.parquet": parquet(given)}, format="xlsx"), "😀" * 16_384
    with monkeypatch.context() as patch, pytest.raises(BadInputError, match=r"row 2.*--format csv"):
        patch.setattr(survey, "MAX_ROWS", 1)
        run_job(job)
    assert keys_in(job.output) == []

    summary = answered_with(job, [saying(long), saying("x" * 32_767)])
    results, rest = (list(s.values) for s in openpyxl.load_workbook(tmp_path / "out/results.xlsx"))
    assert results[1][:4] == ("a", str(2**60), "1850-01-01", "123456789012345678.25")
    assert "row 1 of" in results[1][4]
    assert results[2][:5] == ("b", 1, datetime(2026, 1, 1), 1.5, "x" * 32_767)
    assert (rest[0][0], "".join(rest[0][1:])) == ("E2", long)
    assert "'long cells': 1." in summary.text()


def test_a_schemas_fields_become_typed_columns(order):
    properties = {
        "kind": {"$ref": "#/$defs/Kind"},
        "total": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "urgent": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "size": {"enum": [1, 2]},
        "answer": {"type": "object"},
        "never": {"type": "integer"},
    }
    schema = json.dumps({"properties": properties, "$defs": {"Kind": {"type": "string"}}})
    job = order({"a.csv": b"prompt,Kind\na,x\nb,y"}, format="parquet", response_format=schema)
    said = {"kind": "bug", "total": 3, "urgent": True, "tags": ["a"], "size": 2, "answer": {"a": 1}}
    answered_with(job, [saying(json.dumps(said)), saying('{"kind": "b', "length")])
    fields = table_of(job).select(range(3, 10))
    assert [(field.name, str(field.type)) for field in fields.schema] == [
        *[("model_kind", "string"), ("total", "double"), ("urgent", "bool")],
        *[("tags", "list<element: string>"), ("size", "int64")],
        *[("json_answer", "string"), ("never", "int64")],
    ]
    whole, cut = (list(row.values()) for row in fields.to_pylist())
    assert (whole, cut) == (["bug", 3.0, True, ["a"], 2, '{"a": 1}', None], [None] * 7)


def test_labels_get_their_probabilities(order):
    job = order({"a.txt": b"a\nb"}, format="parquet", labels=["bug", "other"], max_tokens=None)
    run_job(job)
    for row in table_of(job).to_pylist():
        assert row["confidence"] == row[f"probability_{row['answer']}"] >= 0.5
        assert row["probability_bug"] + row["probability_other"] == pytest.approx(1, abs=1e-4)


def test_reasoning_and_tool_calls_get_columns_where_a_row_has_them(order):
    job, calls = order({"a.txt": b"a\nb\nc"}, format="parquet"), [{"function": {"name": "f"}}]
    choices = [
        saying("Yes"),
        saying(None, tool_calls=calls),
        saying(None, "length", reasoning_content="Hm"),
    ]
    summary = answered_with(job, choices)
    table = table_of(job).to_pydict()
    assert (table["answer"], table["reasoning"]) == (["Yes", None, None], [None, None, "Hm"])
    assert table["tool_calls"] == [None, json.dumps(calls), None]
    assert "cut off while still reasoning: 1." in summary.text()


def test_a_job_of_format_3_ends_as_it_would_have(order, monkeypatch):
    dated = labelled(["a"], [1]).append_column("day", [[date(2026, 1, 2)]])
    job = order({"a.parquet": parquet(dated), "b.csv": b"prompt;x\nb;1"}, format="parquet")
    with monkeypatch.context() as patch:
        patch.setattr(plan, "JobIdentity", partial(JobIdentity, format_version=3))
        begun = plan.plan_job(changed(job, limit=1))
    assert not begun.request_of(parse_request({"prompt": "a"}), "a").separate_reasoning
    write_files(job.input, {"skipped then.xlsx": workbook([["prompt"], ["c"]])})
    assert run_job(job).rows == 2
    assert not any("columns" in line for line in lines_of(job.output))
    assert table_of(job).select(["label", "day"]).to_pylist()[0] == {
        "label": 1,
        "day": "2026-01-02",
    }
    run_job(changed(job, format="csv"))
    assert JobFolder(job.output).storage.read("results.csv").startswith('\ufeff"prompt","'.encode())


def test_a_job_on_the_hub_resumes_even_after_a_new_commit(mock_hub, tmp_path, tiny_int8):
    hub, files = "hf://datasets/team/t", {"test.parquet": parquet(labelled(["a", "b"], [1, 0]))}
    commit = mock_hub.push("datasets/team/t", files | {"train.parquet": b""})
    job = order_for(hub, tiny_int8, tmp_path / "out", split="test", format="parquet")
    plan.plan_job(job)
    run_shard(job, range(1))
    mock_hub.push("datasets/team/t", files | {"README.md": b"The rows are the same."})
    assert not plan.plan_job(job).just_planned
    mock_hub.push("datasets/team/t", {"test.csv": b"prompt\nother"})
    with pytest.raises(BadInputError, match=f"to resume, give {hub}@{commit}"):
        run_job(job)
    assert run_job(changed(job, input=f"{hub}@{commit}")).answered == 2
    assert table_of(job)["label"].to_pylist() == ["bug", "billing"]


def test_a_pattern_may_lie_around_its_output_unless_it_matches_that(tmp_path, tiny_int8):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}])
    job = order_for(tmp_path / "*.jsonl", tiny_int8, tmp_path / "out")
    assert run_job(job) == run_job(job)
    with pytest.raises(BadInputError, match="inside the input"):
        run_job(changed(job, input=str(tmp_path / "**/*.jsonl")))


def test_an_inbox_answers_workbooks_and_no_metadata(tmp_path, tiny_int8):
    files = saved_dataset_dict(train=labelled(["a"], [0])) | {
        "a.xlsx": workbook([["prompt"], ["a"]])
    }
    places = {"inbox": write_files(tmp_path / "in", files), "outbox": str(tmp_path / "out")}
    options = {"model": str(tiny_int8), "threads": 1, "defaults": {"max_tokens": 1}}
    inbox = Inbox(**places, **options, format="xlsx")
    assert answer_inbox(inbox, lambda order, job, _: answer_here(order, job)) == {"answered": 2}
    assert len(list((tmp_path / "out").rglob("results.xlsx"))) == 2


def test_a_loosened_gate_is_named(order, tmp_path, tiny_int8, monkeypatch, warnings_logged):
    loose = Validation(gate_fingerprint="gate", loosened=("max_kl is 0.5, above the default",))
    monkeypatch.setattr(jobs, "VALIDATION", loose)
    jobs.publish(tmp_path / "store", tiny_int8)
    job = changed(order({"a.txt": b"a"}), model="tiny", store=str(tmp_path / "store"))
    plan.plan_job(job)
    assert "loosened gate: max_kl is 0.5" in run_job(job).text()
    assert sum("loosened gate" in message for message in warnings_logged) == 2

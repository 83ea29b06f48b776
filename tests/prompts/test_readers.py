"""Any prompt file, as people really save it."""

import csv
import gzip
import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.config.job import JobSettings
from onnxmill.errors import BadInputError
from onnxmill.prompts.files import BadFileError, list_input
from onnxmill.prompts.readers.raw_row import MAX_ROW_CHARACTERS
from onnxmill.prompts.rows import read_requests, read_rows
from onnxmill.store import open_storage
from tests.support.prompt_files import parquet, rows_when_saved, texts

EXPECTED = [("007", "Où est le café, José?"), ("8", 'Say "hi"\non two lines – 5 €')]
CSV = 'id,prompt\n007,"Où est le café, José?"\n8,"Say ""hi""\non two lines – 5 €"\n'
OBJECTS = [{"id": id, "prompt": prompt} for id, prompt in EXPECTED]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


@pytest.fixture
def read(tmp_path):
    return partial(rows_when_saved, tmp_path)


SAME_ROWS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": 'id;prompt\n007;Où est le café, José?\n8;"Say ""hi""\non two lines – 5 €"',
    "header.csv": CSV.replace("id,prompt", " ID ,Prompt "),
    "padded.csv": CSV.replace("id,", "id, ").replace("7,", "7, ").replace("8,", "8, "),
    "title.csv": "Prompts for May, draft 2\n\n" + CSV,
    "title-is-prompt.csv": "Prompt\n\n" + CSV,
    "sep.csv": "sep=,\n" + CSV,
    "blank-rows.csv": CSV.replace("\n8", "\n,\n\n8") + ",,\n",
    "joined.csv": CSV.replace("\n8", "\n\ufeffid,prompt\n8"),
    "title-touching.csv": "Prompts for May, draft 2\n" + CSV,
    "reordered.csv": CSV.replace("\n8,", "\nPrompt,ID\n").replace('€"', '€",8'),
    "trailing-commas.csv": CSV.replace("\n8", ",\n8").rstrip() + ",\n",
    "double-spaced.csv": CSV.replace("\n0", "\r\r\n0").replace("\n8", "\r\r\n8"),
    "utf32.csv": CSV.encode("utf-32"),
    "commas.txt": CSV,
    "wrapped.json": json.dumps({"version": 2, "rows": OBJECTS}),
    "table.tsv": 'id\tprompt\n007\tOù est le café, José?\n8\t"Say ""hi""\non two lines – 5 €"\n',
    "excel.txt": CSV.replace("d,", "d\t").replace(',"', '\t"').encode("utf-16"),
    "packed.CSV.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "array.json": json.dumps(OBJECTS),
    "indented.json": json.dumps(OBJECTS, indent=2),
    "fenced.json": f"```json\n{json.dumps(OBJECTS)}\n```\n",
    "fenced.jsonl": f"```\n{JSONL}```",
    "array.jsonl": json.dumps(OBJECTS, indent=2),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "table.parquet": parquet(OBJECTS),
    "table.parquet.gz": gzip.compress(parquet(OBJECTS)),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_to_save_the_rows_reads_alike(read, name):
    assert texts(read(name, SAME_ROWS[name])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one, two\u2028still\x85one\r\n\r\nlast"),
        ("a.csv", "prompt\none, two\u2028still\x85one\n\nlast\n"),
        ("a.jsonl", '{"prompt": "one, two\u2028still\x85one"}\n\n{"prompt": "last"}'),
        ("a.json", '["one, two\u2028still\x85one", "last"]'),
    ],
)
def test_only_newlines_end_a_row_and_ids_name_the_file(read, name, content):
    expected = [(f"{name}#1", "one, two\u2028still\x85one"), (f"{name}#2", "last")]
    assert texts(read(name, content)) == expected


def test_a_bad_line_costs_only_itself(read):
    lines = [
        b'{"prompt": "cut',
        b"[1, 2]",
        '{"prompt": "né"}'.encode(),
        b'{"id": "\xff", "prompt": "x"}',
        b'{"prompt": "\\ud83d"}',
        b'{"text": "x"}',
        b'{"prompt": " "}',
        b'{"prompt": "x", "n": 129}',
        b'{"prompt": "x", "tools": [{}]}',
        b'{"prompt": "x", "suffix": "y"}',
        b'{"prompt": "x", "deep": ' + b"[" * 70 + b"]" * 70 + b"}",
        b"[" * 100_000,
        b'{"prompt": "' + b"x" * MAX_ROW_CHARACTERS + b'"}',
        b'{"method": "POST", "url": "/v1/embeddings", "body": {"prompt": "x"}}',
        b'{"prompt": "fine"}',
    ]
    rows = read("a.jsonl", b"\n".join(lines))
    assert [row.line for row in rows] == list(range(1, len(lines) + 1))
    assert [text for _, text in texts(rows)] == [
        *["invalid_json_line"] * 2,
        "né",
        *["invalid_encoding"] * 2,
        "missing_column",
        "empty_prompt",
        *["invalid_value"] * 2,
        "unsupported_parameter",
        *["nested_too_deeply"] * 2,
        "row_too_long",
        "invalid_url",
        "fine",
    ]
    assert [json.loads(row.model_dump_json())["id"] for row in rows] == [row.id for row in rows]


def test_a_bad_table_row_costs_only_itself(read):
    rows = read("a.csv", 'id,prompt\n1,"two\nlines"\n2,one, two\n3,"Hi" she said\n4,fine\n')
    assert [(row.line, row.fault and row.fault.code) for row in rows] == [
        (2, None),
        (4, "invalid_csv_row"),
        (5, "invalid_csv_row"),
        (6, None),
    ]
    assert texts(read("a.tsv", 'id\tprompt\n1\t"Hi" she said\n')) == [("1", '"Hi" she said')]
    assert texts(read("b.csv", "id,prompt,Prompt\n1,a,b\n")) == [("1", "ambiguous_column")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,question\n1,Why?\n", "no column named 'prompt'.*'question'.*--prompt-column"),
        ("a.csv", 'id,prompt\n1,"never closed\n2,b\n', "quote that opens on line 2"),
        ("a.csv", b"PK\x03\x04 a workbook", "Excel"),
        ("a.csv", bytes(100), "binary"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}', "cut short"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: a comma"),
        ("a.json", "[" * 100_000, "nests"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "damaged gzip"),
        ("a.jsonl.gz", gzip.compress(b" " * 2**26), "expands to over 500 times"),
        ("a.parquet", parquet(OBJECTS)[:-20], "damaged Parquet"),
        ("a.parquet", parquet([{"text": "x"}]), "no column named 'prompt'"),
        ("a.docx", "words", "Save it as"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(read, name, content, cause):
    with pytest.raises(BadFileError, match=f"{name}.*{cause}"):
        read(name, content)


def test_a_named_encoding_is_used(read):
    rows = read("a.txt", "Привет".encode("cp1251"), encoding="cp1251")
    assert texts(rows) == [("a.txt#1", "Привет")]


def test_a_folder_is_read_in_order_and_a_repeated_id_names_both_lines(any_uri):
    storage = open_storage(any_uri)
    storage.write("a.jsonl", JSONL.encode())
    storage.write("naïve dir/b.csv", b"id,prompt\n,new\n007,again\n")
    for ignored in (".DS_Store", "_SUCCESS", "notes.pdf"):
        storage.write(ignored, b"\0")
    rows = list(read_rows(list_input(any_uri), JobSettings()))
    assert texts(rows) == [*EXPECTED, ("naïve dir/b.csv#1", "new"), ("007", "duplicate_custom_id")]
    assert rows[3].where == "naïve dir/b.csv, line 3"
    assert "a.jsonl, line 1" in rows[3].fault.message
    assert len(list(read_rows(list_input(any_uri), JobSettings(), limit=3))) == 3
    assert len(read_requests(f"{any_uri}/a.jsonl")) == 2


@pytest.mark.parametrize("depth", range(1, 6))
def test_nested_json_in_a_template_stays_whole_whether_escaped_or_not(read, depth):
    example = '{"a": ' * depth + "1" + "}" * depth
    escaped = example.replace("{", "{{").replace("}", "}}")
    (row,) = read("a.csv", "text,n\nX,1\n", template=f"{example} {{text}} {escaped} {example}")
    assert row.request.messages[0].content == f"{example} X {example} {example}"
    half_escaped = example.replace("}", "}}")
    (row,) = read("a.csv", "text,n\nX,1\n", template=f"{half_escaped} {{text}}")
    assert row.request.messages[0].content == f"{example} X"


def test_templates_and_columns(read):
    table = "Review Text,temperature\n{temperature} good,25\n"
    (row,) = read("a.csv", table, template='{review_text} at {Temperature} {{x}} {"a": 1}')
    assert row.request.messages[0].content == '{temperature} good at 25 {x} {"a": 1}'
    assert row.request.temperature == 0
    (row,) = read("a.csv", table, prompt_column="review text", system="Be brief.")
    assert [turn.content for turn in row.request.messages] == ["Be brief.", "{temperature} good"]


def test_a_table_sets_each_rows_settings(read):
    table = "prompt;Max Tokens;temperature;n\na;5;0,5;7\nb;;;8\nc;1.000;;9\n"
    first, second, ambiguous = read("a.csv", table, max_tokens=9)
    assert (first.request.max_tokens, first.request.temperature, first.request.n) == (5, 0.5, 1)
    assert (second.request.max_tokens, second.request.temperature) == (9, 0)
    assert "'1.000'" in ambiguous.fault.message


def test_flags_fill_in_only_what_a_row_leaves_out(read):
    chat = {"messages": [{"role": "user", "content": "a"}], "temperature": 0.3}
    lines = [
        {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "b", "logprobs": 1}},
        {"prompt": "c", "stop": "\n", "max_tokens": 3.0, "topic": "mine"},
    ]
    flags = {"max_tokens": 7, "stop": ["."], "logprobs": 2, "echo": True, "top_p": 0.5}
    flags |= {"logit_bias": '{"5": -100}', "response_format": '{"type": "array"}'}
    chat, text, simple = (
        r.request for r in read("a.jsonl", "\n".join(map(json.dumps, lines)), **flags)
    )
    assert (chat.temperature, text.temperature, simple.temperature) == (0.3, 1, 0)
    assert (chat.max_tokens, text.max_tokens, simple.max_tokens) == (7, 7, 3)
    assert (chat.logprobs, text.logprobs, chat.echo, text.echo) == (2, 1, False, True)
    assert (chat.stop, simple.stop, text.logit_bias) == ((".",), ("\n",), {5: -100})
    assert json.loads(simple.json_schema) == {"type": "array"}


def test_the_flags_for_special_tokens_reach_each_request(read):
    flags = {"stop_token_ids": [3], "skip_special_tokens": False, "parse_special_tokens": True}
    body = read("a.txt", "Hi", seed=4, **flags)[0].request.body()
    assert body.items() >= flags.items() and "seed" not in body


@pytest.mark.parametrize(
    "flags",
    [
        {"temperature": 3},
        {"template": "{{no column}}"},
        {"template": "{a}", "prompt_column": "a"},
        {"raw": True, "system": "x"},
        {"encoding": "klingon"},
        {"response_format": "json"},
    ],
    ids=str,
)
def test_a_bad_flag_is_refused_once_and_not_for_each_row(read, flags):
    with pytest.raises(BadInputError):
        read("a.jsonl", JSONL, **flags)


cells = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"))
tables = st.lists(cells.filter(str.strip), min_size=1, max_size=5)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_a_table_and_an_array(tmp_path_factory, prompts, delimiter, encoding):
    folder = tmp_path_factory.mktemp("table")
    with (folder / "a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    (folder / "b.json").write_text(json.dumps(prompts, indent=1), encoding=encoding)
    rows = read_rows(list_input(str(folder)), JobSettings())
    assert [text for _, text in texts(rows)] == prompts * 2


scraps = st.sampled_from([*(bytes([b]) for b in b'[]{}",;:\n\r\t\0\xff\xe9\\ 1'), b"prompt", b"id"])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(scraps, max_size=30), st.sampled_from(["csv", "json", "jsonl", "txt"]))
def test_any_bytes_give_rows_or_a_refusal(tmp_path_factory, pieces, suffix):
    path = tmp_path_factory.getbasetemp() / f"scraps.{suffix}"
    path.write_bytes(b"".join(pieces))
    try:
        for row in read_rows(list_input(str(path)), JobSettings()):
            assert (row.request is None) != (row.fault is None)
            assert json.loads(row.model_dump_json())["id"] == row.id
    except BadFileError as error:
        assert str(path) in str(error)


def test_an_array_larger_than_the_buffer_keeps_its_line_numbers(read):
    rows = read("a.json", json.dumps([{"prompt": "x" * 300}] * 1000, indent=1))
    assert [row.line for row in rows] == list(range(2, 3002, 3))

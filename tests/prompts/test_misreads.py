"""Files that can be read wrongly give the right rows, or say why they cannot."""

import csv
import gzip
import io
import json
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow
import pytest

from onnxmill.config.job import JobSettings
from onnxmill.prompts.check import ErrorTally
from onnxmill.prompts.files import BadFileError, list_input
from onnxmill.prompts.readers import raw_row
from onnxmill.prompts.rows import read_rows
from onnxmill.store import open_storage
from tests.support.prompt_files import asked, parquet, rows_when_saved, texts


@pytest.fixture
def read(tmp_path):
    return partial(rows_when_saved, tmp_path)


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows_before", [0, 300])
def test_one_accent_is_enough_however_late(read, warnings_logged, encoding, rows_before):
    for text in ("é", "£5", "It’s", "Où ?", "5 €", "þrír", "Größe"):
        expected = ["Name a river, please"] * rows_before + [text]
        assert asked(read("a.csv", table(["prompt"], *zip(expected)).encode(encoding))) == expected
    assert len(warnings_logged) == (7 if encoding == "cp1252" else 0)


def test_an_accent_after_a_megabyte_counts(read):
    expected = ["a" * 2**18] * 5 + ["Größe"]
    assert asked(read("a.txt", "\n".join(expected).encode("cp1252"))) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("last", ["Bye", "Größe"])
def test_control_codes_do_not_make_text_binary(read, encoding, last):
    expected = ["GIF89a is what?", "\x1b[31mERROR\x1b[0m", last]
    assert asked(read("a.txt", "\r\n".join([*expected, "\x1a"]).encode(encoding))) == expected


def test_a_guess_of_windows_1252_shows_what_it_gave(read, warnings_logged):
    read("a.csv", "prompt\nПривет\n".encode("cp1251"))
    assert "'Ïðèâåò'" in warnings_logged[0] and "--encoding" in warnings_logged[0]


@pytest.mark.parametrize(
    "content",
    [
        "id,body,type\n1,Refund,email\n2,Call me,text\n3,Thanks,email\n",
        "id,body,type\n\n1,Call me,text\n\n2,Thanks,email\n",
        "Tickets\n\nbody;type\nCall me;text\nThanks;email\n",
        "body;type\nSend a fax, text, or letter;email\nThanks;email\n",
        'body,type\n"Send a\ntext\nsoon",email\n',
    ],
)
def test_a_row_that_holds_the_columns_name_is_not_the_header(read, content):
    with pytest.raises(BadFileError, match=r"no column named 'text'.*'body', 'type'"):
        read("a.csv", content, prompt_column="text")


@pytest.mark.parametrize("title", ["Tickets, May\n", "Tickets,\n", "By,Ann\nOn,Monday\n\n"])
def test_a_title_as_wide_as_the_table_is_a_title(read, title):
    assert asked(read("a.csv", title + "text,type\nHi,fax\n", prompt_column="text")) == ["Hi"]


def test_a_repeated_header_may_add_a_column(read, warnings_logged):
    rows = read("a.csv", "id,prompt\n1,a\nnote,prompt,id\nx,b,2\nid,prompt\n3,c\n")
    assert texts(rows) == [("1", "a"), ("2", "b"), ("3", "c")]
    assert "Line 3 is a header" in warnings_logged[0]


def test_a_repeated_header_may_rename_a_column(read):
    rows = read("a.csv", "id,prompt,topic\n1,a,x\nprompt,subject,id\nb,y,2\n")
    assert texts(rows) == [("1", "a"), ("2", "b")]


@pytest.mark.parametrize("delimiter", "\t,")
def test_stray_quotes_do_not_join_rows_in_silence(read, delimiter):
    content = 'id,prompt\n1,"Open\n2,River\n3,TV of 55"\n4,"def f():\n,pass"\n'
    joined, code = read("a.csv", content.replace(",", delimiter))
    assert "Lines 2 to 4 look like 3 rows" in joined.fault.message
    assert asked([code]) == [f"def f():\n{delimiter}pass"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1,Say hello, politely,\n", ["invalid_csv_row"]),
        ("1,Count to 1,000,\n2,Hi,\n", ["invalid_csv_row", "Hi"]),
        ("1,Hello,x,\n2,Hi,y,\n", ["Hello", "Hi"]),
        ("1,Hello,,,\n2,Hi\n", ["Hello", "Hi"]),
    ],
)
def test_an_empty_extra_cell_is_an_error_if_the_prompt_may_be_cut(read, rows, expected):
    assert asked(read("a.csv", "id,prompt,note\n" + rows)) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("rule", ["|:--|---:|", "|-|:-:|"])
def test_a_markdown_table(read, name, rule):
    content = f'| id | prompt |\n{rule}\n| 1 | "a \\| b |\n| 2 | C:\\new" |\n'
    assert texts(read(name, content)) == [("1", '"a | b'), ("2", 'C:\\new"')]


def test_an_empty_or_absent_cell_is_empty_text(read):
    rows = read("a.csv", "text,column name\na,\nb\n", template="{column name}:{text}")
    assert asked(rows) == [":a", ":b"]


RECORDS = [{"id": 7, "text": "a"}, {"id": 8, "text": "b"}]
LAYOUTS = {
    "records": RECORDS,
    "columns": {"id": {"0": 7, "1": 8}, "text": {"0": "a", "1": "b"}},
    "index": {"0": RECORDS[0], "1": RECORDS[1]},
    "split": {"columns": ["id", "text"], "index": [0, 1], "data": [[7, "a"], [8, "b"]]},
    "table": {"schema": {"fields": [{"name": "id"}, {"name": "text"}]}, "data": RECORDS},
    "labelled columns": {"id": {"x": 7, "y": 8}, "text": {"x": "a", "y": "b"}},
    "labelled index": {"x": RECORDS[0], "y": RECORDS[1]},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pandas_layouts(read, warnings_logged, layout, indent):
    content = json.dumps(LAYOUTS[layout], indent=indent)
    assert texts(read("a.json", content, prompt_column="text")) == [("7", "a"), ("8", "b")]
    assert len(warnings_logged) == layout.startswith("labelled")


@pytest.mark.parametrize("indent", [None, 2])
def test_the_layout_without_names_is_named(read, indent):
    rows = read("a.json", json.dumps([[7, "a"], [8, "b"]], indent=indent))
    assert ['"values" layout' in row.fault.message for row in rows] == [True, True]


def test_a_series_is_a_column_of_prompts(read):
    for series in ({"0": "a", "1": "b"}, {"name": None, "index": [0, 1], "data": ["a", "b"]}):
        assert asked(read("a.json", json.dumps(series))) == ["a", "b"]


def test_one_row_of_objects_is_not_a_table(read):
    assert asked(read("a.jsonl", lines({"q": {"text": "a"}}), template="{q[text]}")) == ["a"]
    body = {"messages": [{"role": "user", "content": "a"}]}
    assert asked(read("a.json", lines({"body": body}))) == ["a"]


CHAT = [("system", "Be brief."), ("user", "A fruit?"), ("assistant", "Pear."), ("user", "More?")]
OPENAI = [{"role": role, "content": text} for role, text in CHAT]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[role], "value": text, "weight": 1} for role, text in CHAT]


def turns(row):
    return [(turn.role, turn.content) for turn in row.request.messages]


@pytest.mark.parametrize("chat", [OPENAI, SHAREGPT])
@pytest.mark.parametrize("column", ["conversations", "messages", "prompt"])
@pytest.mark.parametrize("named", [False, True])
def test_a_chat_in_any_column_of_any_file(read, chat, column, named):
    by_key = {key: [turn[key] for turn in chat] for key in chat[0]}
    files = {
        "a.json": json.dumps([{"id": 1, column: chat}]),
        "a.jsonl": lines({"id": 1, column: chat}),
        "a.parquet": parquet([{"id": 1, column: chat}]),
        "by-key.parquet": parquet([{"id": 1, column: by_key}]),
        "a.csv": table(["id", column], [1, json.dumps(chat, indent=1)]),
        "pandas.csv": table([column], [chat]),
    }
    for name, content in files.items():
        (row,) = read(name, content, prompt_column=column if named else None)
        assert turns(row) == CHAT, name


def test_a_chat_that_ends_with_its_answer(read, warnings_logged):
    content = lines(*[{"messages": OPENAI[:3]}] * 2)
    assert turns(read("a.jsonl", content)[0]) == CHAT[:3]
    assert turns(read("a.jsonl", content, prompt_column="messages")[0]) == CHAT[:2]
    assert turns(read("a.jsonl", lines({"conversations": SHAREGPT[:3]}))[0]) == CHAT[:2]
    assert ["is left out" in warning for warning in warnings_logged] == [False, True, True]


def test_text_that_only_looks_like_a_chat_stays_text(read):
    text = json.dumps(OPENAI)
    assert asked(read("a.jsonl", lines({"prompt": text}))) == [text]
    assert asked(read("a.csv", table(["a"], [text]), template="{a}")) == [text]
    assert asked(read("a.csv", table(["prompt"], [text + " Why?"]))) == [text + " Why?"]
    assert read("a.csv", table(["prompt"], [text]), raw=True)[0].request.prompts == (text,)


@pytest.mark.parametrize(
    ("row", "flags", "advice"),
    [
        ({"turns": ["a", "b"]}, {"prompt_column": "turns"}, "--template '{turns[0]}'"),
        ({"turns": ["a", "b"]}, {}, "--template '{turns[0]}'"),
        ({"q": {"text": "a"}}, {"prompt_column": "q"}, "--template '{q[text]}'"),
        ({"chosen": OPENAI, "rejected": OPENAI}, {}, "'chosen', 'rejected'. Choose one"),
        ({"prompt": "a", "messages": OPENAI}, {}, "Choose with --prompt-column"),
        ({"c": '[{"role": "user" "content": "a"}]'}, {"prompt_column": "c"}, "not valid JSON"),
        ({"c": '[{"role": "user", "content": "cut'}, {"prompt_column": "c"}, "not valid JSON"),
        ({"c": [{"from": "Ann", "value": "a"}]}, {}, "not 'ann'"),
        ({"turns": ["a"]}, {"template": "{turns[1]}"}, "a list of 1"),
        ({"turns": "abc"}, {"template": "{turns[0]}"}, "a single value"),
        ({"url": "/v1/responses", "body": {"input": "a"}}, {}, "'/v1/responses' is not served"),
    ],
)
def test_an_error_row_says_how_to_settle_it(read, row, flags, advice):
    assert advice in read("a.jsonl", lines(row), **flags)[0].fault.message


def test_a_template_reaches_into_cells(read):
    row = {"turns": ["a", "b"], "chat": OPENAI, "user": {"name": "c"}, "user.name": "d", "x [m]": 5}
    template = """{turns[0]} {Turns[-1]} {chat[1]["content"]} {chat[2].role} {user['name']} """
    template += '{user.name} {x [m]} {"turns": [0]}'
    expected = ['a b A fruit? assistant c d 5 {"turns": [0]}']
    assert asked(read("a.jsonl", lines(row), template=template)) == expected
    cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
    assert asked(read("a.csv", table(row, cells), template=template)) == expected


def test_misspelt_fields_get_one_warning_and_data_gets_none(read, warnings_logged):
    data = {"prompt": "a", "temp": 25, "temperature_c": 1, "num_teams": 2, "tokens": 5, "seeds": 3}
    data |= {
        "top_n": 3,
        "n_tokens": 4,
        "logprob": -1.5,
        "models": "x",
        "stops": "Bern",
        "tool": "x",
    }
    read("data.jsonl", lines(data))
    assert not warnings_logged
    slips = [{"temprature": 1, "topP": 0.5}, {"max_new_tokens": 4}, {"temprature": 0}]
    read("a.jsonl", lines(*(data | slip for slip in slips)))
    read("a.csv", "prompt,maxTokens\na,5\n")
    in_json, in_table = warnings_logged
    assert "'temprature' (`temperature`?), 'topP' (`top_p`?), 'max_new_tokens' (`max_t" in in_json
    assert "'maxTokens' (`max_tokens`?)" in in_table


def test_times_that_python_cannot_hold_are_text(read):
    times = pyarrow.array([1], pyarrow.timestamp("ns"))
    nested = pyarrow.StructArray.from_arrays([pyarrow.ListArray.from_arrays([0, 1], times)], ["at"])
    content = parquet({"a": times, "b": nested})
    (text,) = asked(read("a.parquet", content, template="{a}|{b.at[0]}"))
    assert text.split("|") == ["1970-01-01 00:00:00.000000001"] * 2


def test_links_are_followed_for_reading_and_never_for_deleting(tmp_path, warnings_logged):
    for name in ("in/real/a.txt", "in/..2024/mounted/b.txt", "blobs/0f3", "other/d.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    followed = {"..data": "..2024", "mounted": "..data/mounted", "c.txt": "../blobs/0f3"}
    followed |= {"other": "../other", "other/back": "../in"}
    skipped = {"again": "real", "gone.txt": "nowhere", "loop": "loop", "up": ".."}
    for name, target in (followed | skipped).items():
        (tmp_path / "in" / name).symlink_to(target)
    rows = read_rows(list_input(str(tmp_path / "in")), JobSettings())
    assert [row.file for row in rows] == ["c.txt", "mounted/b.txt", "other/d.txt", "real/a.txt"]
    assert warnings_logged[0].endswith("'again', 'gone.txt', 'loop', 'other/back', 'up'.")
    (tmp_path / "in/loop").unlink()
    assert "other/d.txt" not in [entry.key for entry in open_storage(tmp_path / "in").list()]


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz", "a.csv.gz", "a.parquet"])
def test_endless_blank_rows_are_refused(read, monkeypatch, name):
    monkeypatch.setattr(raw_row, "MAX_BLANK_ROWS", 1000)
    blanks = gzip.compress(b"prompt\n" + b" \r\n" * 2000)
    with pytest.raises(BadFileError, match="over 1,000 blank rows"):
        read(name, parquet([{"prompt": None}] * 2000) if "parquet" in name else blanks)


def test_a_gzip_bomb_is_refused_before_its_first_row(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 20_000_000))
    with pytest.raises(BadFileError, match="expands"):
        next(read_rows(list_input(str(tmp_path)), JobSettings()))


def test_a_row_costs_what_it_holds_however_wide_the_header(read):
    (row,) = read("a.csv", "prompt" + ",x" * 5000 + "\na" + ",1" * 5000)
    assert len(row.columns) == 5001 and max(map(len, row.columns)) < 10
    (row,) = read("a.csv", "prompt" + ",x" * 5000 + "\na")
    assert len(row.columns) < 300
    with pytest.raises(BadFileError, match="over 250,000 columns"):
        read("a.csv", "prompt" + "," * 250_000)


def test_a_row_of_many_long_cells_is_refused(read):
    with pytest.raises(BadFileError, match="row on line 2 has over"):
        read("a.csv", "id,prompt\n" + f'"{"x" * 2**20}\n",' * 17)


_ARROW_PEAK = """
import sys, pyarrow
from onnxmill.config.job import JobSettings
from onnxmill.prompts.rows import read_rows
from onnxmill.prompts.files import list_input
rows = read_rows(list_input(sys.argv[1]), JobSettings(), limit=2)
print(*(row.fault.code for row in rows), pyarrow.default_memory_pool().max_memory())
"""


@pytest.mark.parametrize("in_lists", [False, True])
def test_a_long_text_that_parquet_repeats_is_not_multiplied(tmp_path, in_lists):
    count, length = (64 * 40, 500_000) if in_lists else (64, 17_000_000)
    cells = pyarrow.DictionaryArray.from_arrays(np.zeros(count, "int32"), ["x" * length])
    if in_lists:
        cells = pyarrow.ListArray.from_arrays(list(range(0, count + 1, 40)), cells)
    content = parquet({"prompt": ["a"] * 64, "doc": cells}, compression="zstd", store_schema=False)
    (tmp_path / "a.parquet").write_bytes(content)
    *codes, peak = subprocess.check_output([sys.executable, "-c", _ARROW_PEAK, tmp_path]).split()
    assert codes == [b"row_too_long"] * 2 and int(peak) < 200e6


def test_a_repeated_error_is_told_once_with_its_count(read):
    rows = [{"id": "same", "prompt": "a"}, *({"prompt": "a", "n": 200 + n} for n in range(3))]
    tally = ErrorTally()
    for row in read("a.jsonl", lines(*[{"text": "a"}] * 400, *rows, rows[0])):
        if row.fault:
            tally.add(row, row.fault)
    repeated, alike, single = tally.describe()
    assert repeated.startswith("a.jsonl, line 1: The row has no `prompt`")
    assert repeated.endswith(
        "400 rows have this error. The next: line 2; line 3; line 4; line 5; …"
    )
    assert alike.endswith("3 rows have an error like this. The next: line 403; line 404.")
    assert single.startswith("a.jsonl, line 405: The id 'same'") and "\n" not in single

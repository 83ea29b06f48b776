"""Excel workbooks as input."""

import io
import random
import zipfile
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import partial

import openpyxl
import pytest
import xlsxwriter

from onnxmill.prompts.files import BadFileError
from tests.support.prompt_files import asked, rows_when_saved, texts, workbook

TABLE = [["id", "prompt"], ["a", "one"], ["b", "two"]]


@pytest.fixture
def read(tmp_path):
    return partial(rows_when_saved, tmp_path, "a.xlsx")


def zipped(parts):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_cells_read_as_people_see_them(read):
    shown = {
        "007": "007",
        "=1+1": "=1+1",
        "12345678901234567890": "12345678901234567890",
        "a\r\n\x07b _x000D_ 😀": "a\r\n\x07b _x000D_ 😀",
        42.0: "42",
        0.1 + 0.2: "0.3",
        123456789012345: "123456789012345",
        (7, "00000"): "00007",
        (1234567, "000-00"): "12345-67",
        (0.125, "0.0%"): "12.5%",
        (0.125, "0%"): "13%",
        (46054, 31): "2026-02-01",  # 2026年2月1日, a built-in format
        (1234.5, "#,##0.00 €"): "1234.5",
        date(2026, 2, 1): "2026-02-01",
        (datetime(2026, 2, 1, 9, 30), "m/d/yy h:mm"): "2026-02-01 09:30:00",
        (time(9, 30), "h:mm"): "09:30:00",
        (timedelta(hours=30), "[h]:mm"): "30:00:00",
    }
    content = workbook([["prompt"], *([cell] for cell in shown)])
    assert asked(read(content)) == list(shown.values())
    assert asked(read(content, template="{prompt}")) == list(shown.values())


@pytest.mark.parametrize(
    "rows",
    [
        [["Tickets of May"], [], *TABLE],
        [["Prompt"], *TABLE],
        [["Exported by", "Ann"], *TABLE],
        [[], *([None, *row] for row in TABLE)],
        [[" ID", "Prompt "], TABLE[1], [], [" ", ""], TABLE[2], [("", "0.00")]],
        [*TABLE[:2], ["Prompt", "id"], ["two", "b"]],
    ],
)
def test_a_sheet_as_people_lay_it_out_gives_the_same_rows(read, rows):
    assert texts(read(workbook(rows))) == [("a", "one"), ("b", "two")]


def test_no_cell_is_lost_and_an_error_names_the_row(read):
    rows = read(workbook([["prompt", "x", "x"], [], ["a", 1, 2, "stray"], [None, 3]]))
    assert rows[0].columns == {"prompt": "a", "x": 1, "x ": 2, "column 4": "stray"}
    assert (rows[1].place, rows[1].fault.code) == ("row 4", "empty_prompt")
    (indexed,) = read(workbook([[None, "prompt"], [0, "a"]]))  # as pandas writes it
    assert list(indexed.columns) == ["column 1", "prompt"]


def test_the_sheet_with_prompts_is_read_and_several_are_not_guessed(read, warnings_logged):
    assert asked(read(workbook(Notes=[["Read me"]], Empty=[], May=TABLE))) == ["one", "two"]
    assert warnings_logged == ["a.xlsx: Only the sheet 'May' is read, and not 'Notes'."]
    both = workbook(May=TABLE, June=[["prompt"], ["three"]])
    assert asked(read(both, sheet="june")) == ["three"]
    with pytest.raises(BadFileError, match=r"'May', 'June' all have prompts.*--sheet"):
        read(both)
    with pytest.raises(BadFileError, match=r"no sheet 'July'.*'May', 'June'"):
        read(both, sheet="July")


def test_a_sheet_that_cannot_be_chosen_is_not_ignored_in_silence(tmp_path, warnings_logged):
    assert asked(rows_when_saved(tmp_path, "a.csv", "prompt\none", sheet="May")) == ["one"]
    assert "--sheet" in warnings_logged[0]


def test_a_formula_gives_its_value_or_is_named(read, warnings_logged):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["prompt", "note"])
        sheet.write_formula(1, 0, '="a"&"b"', None, "ab")
        sheet.write_formula(1, 1, "=1+1")  # for which XlsxWriter stores 0
        sheet.write_formula(2, 0, "=NA()", None, "#N/A")
    good, bad = read(buffer.getvalue())
    assert good.columns == {"prompt": "ab", "note": "=1+1"} and "'note'" in warnings_logged[0]
    assert bad.fault.message.startswith("A3 holds the error #N/A.")

    book = openpyxl.Workbook()  # which stores no value
    for row in (["prompt"], ["=B2"]):
        book.active.append(row)
    book.save(buffer := io.BytesIO())
    assert "A2 holds a formula whose value was never" in read(buffer.getvalue())[0].fault.message


def test_hidden_rows_and_merged_cells_are_named(read, warnings_logged):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["prompt", "one", "two"])
        sheet.merge_range("B2:B3", "both")
        sheet.set_row(2, options={"hidden": True})
    assert asked(read(buffer.getvalue())) == ["one", "two"]
    assert "hidden" in warnings_logged[0] and "'B2:B3'" in warnings_logged[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: workbook([["text", "kind"], ["a", "prompt"]]), "seem to be 'text', 'kind'"),
        (lambda: workbook(TABLE)[:-30], "damaged Excel workbook"),
        (
            lambda: b"\xd0\xcf\x11\xe0" + bytes(99),
            r"\.xls\), one with a password.*Save it as \.xlsx",
        ),
        (lambda: zipped({"META-INF/manifest.xml": ""}), r"\.ods\)\. Save it as \.xlsx"),
        (lambda: zipped({"a.csv": "prompt"}), "ZIP archive. Unpack it"),
        (lambda: zipped({"[Content_Types].xml": bytes(2**25 + 1)}), "expands to over 500 times"),
    ],
)
def test_what_is_no_table_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(BadFileError, match=cause):
        read(content())


def test_a_damaged_part_never_ends_in_a_traceback(read):
    with zipfile.ZipFile(io.BytesIO(workbook([*TABLE, [date(2026, 1, 1), (5, "0%")]]))) as archive:
        parts = {name: archive.read(name) for name in archive.namelist() if "theme" not in name}
    chance, opened = random.Random(0), 0
    for _ in range(60):
        part = bytearray(parts[name := chance.choice(sorted(parts))])
        part[chance.randrange(len(part))] = chance.choice(b"09-sA<")
        with suppress(BadFileError):
            opened += bool(read(zipped(parts | {name: bytes(part)})))
    assert 0 < opened < 60

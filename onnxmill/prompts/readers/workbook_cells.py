"""A workbook's cells as people see them. openpyxl parses the file."""

import re
import warnings
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import IO, Any, NamedTuple, TypeAlias

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from onnxmill.prompts.readers.raw_row import EXCEL_DIGITS, DateText, DateTimeText, FormattedNumber

_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')
# As for an id or a postcode: 00000, 000-00-0000.
_PADDED = re.compile(r"0(\\?[- ]?0)+")
_PERCENT = re.compile(r"[#,0]*(?:\.(0*))?\s?%")
# Built-in formats of Chinese, Japanese and Korean Excel, with the plain date or time for each.
_EAST_ASIAN = dict.fromkeys([*range(27, 37), *range(50, 59)], 14) | {32: 20, 33: 21}


class Cell(NamedTuple):
    value: Any
    formatted: FormattedNumber | None = None
    # Why it shows no value, as the end of a sentence. `value` is then its formula or its error.
    fault: str | None = None


# A row's number, and its cells that hold something, by column number.
SheetRow: TypeAlias = tuple[int, dict[int, Cell]]


def address(row: int, column: int) -> str:
    return f"{get_column_letter(column)}{row}"


def open_sheets(file: IO[bytes]) -> list["Sheet"]:
    reader = _Reader(file, read_only=True, data_only=True, keep_links=False)
    with warnings.catch_warnings(action="ignore"):  # of what openpyxl could not write back
        reader.read()
    for at, style in enumerate(reader.wb._cell_styles):
        if style.numFmtId in _EAST_ASIAN:  # openpyxl would give the day's serial number
            style.numFmtId = _EAST_ASIAN[style.numFmtId]
            reader.wb._date_formats.add(at)
    # Programs that compute no formulas ask Excel to, and some store 0 for each until then.
    computed = b'fullCalcOnLoad="1"' not in reader.archive.read(reader.parser.workbook_part_name)
    return [Sheet(sheet, computed) for sheet in reader.wb.worksheets]


class Sheet:
    def __init__(self, sheet: Any, computed: bool) -> None:
        self._sheet, self._computed = sheet, computed
        self.name: str = sheet.title
        self.visible: bool = sheet.sheet_state == "visible"
        # These are known once all rows have been read.
        self.hidden_rows = 0
        self.merged: list[Any] = []

    def rows(self) -> Iterator[SheetRow]:
        """Those that are not blank."""
        sheet, book = self._sheet, self._sheet.parent
        self.hidden_rows = 0
        with sheet._get_source() as source:
            parser = _Parser(
                source,
                sheet._shared_strings,
                data_only=True,
                epoch=book.epoch,
                date_formats=book._date_formats,
                timedelta_formats=book._timedelta_formats,
            )
            for number, parsed in parser.parse():
                # Taken out, or the parser would keep something of every row.
                hidden = parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true")
                cells = {each["column"]: cell for each in parsed if (cell := self._cell(each))}
                if any(str(cell.value).strip() for cell in cells.values()):
                    self.hidden_rows += hidden
                    yield number, cells
            self.merged = parser.merged_cells.mergeCell if parser.merged_cells else []

    def _cell(self, parsed: dict[str, Any]) -> Cell | None:
        formula, value, kind = parsed.pop("formula"), parsed["value"], parsed["data_type"]
        is_stand_in = value is None or (value == 0 and not self._computed)
        if formula and kind == "n" and is_stand_in:
            return Cell(formula, fault="a formula whose value was never computed")
        if value is None or value == "":
            return None
        if kind == "e":
            return Cell(value, fault=f"the error {value[:20]}")
        if isinstance(value, str):
            return Cell(_unescaped(value))
        if isinstance(value, bool):
            return Cell(value)
        format = ReadOnlyCell(self._sheet, **parsed).number_format
        if isinstance(value, int | float):
            shown, number = _number(value, format), value
        else:
            shown, number = _moment(value, format), to_excel(value)
        is_formatted = format != "General" and abs(number) < 10**EXCEL_DIGITS
        return Cell(shown, (number, format) if is_formatted else None)


def _unescaped(text: str) -> str:
    """A control character is stored as `_x000D_`, and an emoji may be two such halves."""
    if "_x" not in text:
        return text
    return str(unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _number(stored: float, format: str) -> int | float | str:
    number = Decimal(stored if isinstance(stored, int) else f"{stored:.{EXCEL_DIGITS}g}")
    if percent := _PERCENT.fullmatch(format):
        with localcontext(rounding=ROUND_HALF_UP):
            return f"{number * 100:.{len(percent[1] or '')}f}%"
    if not (number.is_finite() and number == number.to_integral() and abs(number) < 10**30):
        return float(number)
    if number >= 0 and _PADDED.fullmatch(format):
        digits = list(str(int(number)).zfill(format.count("0")))
        marks = reversed(format.replace("\\", ""))
        tail = [digits.pop() if mark == "0" else mark for mark in marks]
        return "".join([*digits, *reversed(tail)])
    return str(int(number)) if format == "@" else int(number)


def _moment(value: date | time | timedelta, format: str) -> str:
    """In ISO's order, since 01/02/2026 is two days."""
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, time):
        return value.isoformat()
    if not isinstance(value, datetime):
        return DateText(value)
    shows_time = "h" in _LITERALS.sub("", format).lower()
    return DateTimeText(value) if shows_time or value.time() != time() else DateText(value.date())


class _Reader(ExcelReader):  # type: ignore[misc]
    def read_strings(self) -> None:
        """openpyxl half undoes their escapes, after which text can pass for an escape."""
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                for _, node in iterparse(source):
                    if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(node).content)
                        node.clear()


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """openpyxl gives either values or formulas, so a formula with no value would look blank."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        formula = element.find(FORMULA_TAG)
        text = None if formula is None else f"={formula.text or ''}"
        return {**super().parse_cell(element), "formula": text}

    def parse_extensions(self, element: Any) -> None:
        """Nothing in them is a cell, and openpyxl would warn of each."""

    parse_formatting = parse_extensions

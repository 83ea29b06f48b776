"""`results.xlsx`. Each cell is written as what it is, so no text becomes a formula or a number."""

import math
import re
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from onnxmill.batch.job import ColumnType, Job
from onnxmill.batch.tables.layout import FinishedBlock, Layout
from onnxmill.prompts.readers.raw_row import EXCEL_DIGITS, FormattedNumber
from onnxmill.prompts.template import as_text

MAX_ROWS = 1_048_575  # below the header
LONG_CELLS = "long cells"
# Excel counts characters in UTF-16, where an emoji is two.
_MAX_CELL_UNITS = 32_767
_PIECE_CHARACTERS = 16_000
_DATE_FORMATS = {"date": "yyyy-mm-dd", "datetime": "yyyy-mm-dd hh:mm:ss"}
# Excel has no earlier dates, and takes 1900 for a leap year.
_FIRST_DATE = datetime(1900, 3, 1)
_COLUMN_WIDTH = 20
_CONTROL = r"\x00-\x08\x0b-\x1f\ufffe\uffff"
# A workbook stores these as `_x0007_`, and so too an underscore that could pass for that start.
_NEEDS_ESCAPE = re.compile(rf"[{_CONTROL}]|_(?=x[0-9A-Fa-f]{{4}}[_{_CONTROL}])")


def write_workbook(
    job: Job, layout: Layout, blocks: Iterable[FinishedBlock], path: Path
) -> list[str]:
    import xlsxwriter

    options = {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}
    # Given a name, XlsxWriter would hide a full disk behind an error of its own.
    with path.open("wb") as file:
        book = xlsxwriter.Workbook(file, options)
        book.set_properties({"created": job.created})  # so that any run writes the same bytes
        sheet = _Sheet(book, layout.columns)
        for block in blocks:
            for (row, _), cells in zip(block.rows.values(), layout.cells(block), strict=True):
                sheet.append(cells, row.formatted)
        try:
            sheet.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
    if not sheet.long_cells:
        return []
    return [
        f"Cells past Excel's {_MAX_CELL_UNITS:,} characters, which go on in the sheet "
        f"'{LONG_CELLS}': {sheet.long_cells:,}."
    ]


class _Sheet:
    def __init__(self, book: Any, columns: dict[str, ColumnType]) -> None:
        from openpyxl.styles.numbers import builtin_format_id

        self._book, self._columns = book, columns
        # Only by its number does Excel's usual date follow the reader's country, not America.
        self._format = cache(
            lambda code: book.add_format({"num_format": builtin_format_id(code) or code})
        )
        self._sheet, self._rest = self._add("results"), None
        self._row = self.long_cells = 0
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, len(columns) - 1, _COLUMN_WIDTH)
        self._sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        bold = book.add_format({"num_format": "@", "bold": True})
        for at, name in enumerate(columns):
            self._sheet.write_string(0, at, self._fitted(name, at), bold)

    def append(self, cells: list[Any], formatted: dict[str, FormattedNumber]) -> None:
        self._row += 1
        for at, ((name, kind), cell) in enumerate(zip(self._columns.items(), cells, strict=True)):
            if name in formatted:
                number, code = formatted[name]
                self._sheet.write_number(self._row, at, number, self._format(code))
            elif cell is not None and cell != "":
                self._write(at, cell, kind)

    def close(self) -> None:
        self._sheet.autofilter(0, 0, self._row, len(self._columns) - 1)
        self._book.close()

    def _add(self, name: str) -> Any:
        sheet = self._book.add_worksheet(name)
        # XlsxWriter's own misses those that overlap, so `_x0041_x0042_` would read as `_x0041B`.
        sheet._escape_control_characters = _escaped
        return sheet

    def _write(self, at: int, cell: Any, kind: ColumnType) -> None:
        sheet, row = self._sheet, self._row
        if isinstance(cell, bool):
            sheet.write_boolean(row, at, cell)
        elif isinstance(cell, int | float) and _is_exact(cell):
            # From 12 digits on, Excel would show a whole number as 1.23457E+11.
            is_long = isinstance(cell, int) and abs(cell) >= 10**11
            sheet.write_number(row, at, cell, self._format("0") if is_long else None)
        elif kind in _DATE_FORMATS and _is_excels(moment := datetime.fromisoformat(cell)):
            sheet.write_datetime(row, at, moment, self._format(_DATE_FORMATS[kind]))
        else:
            # With this format it also stays text when somebody edits the cell.
            sheet.write_string(row, at, self._fitted(as_text(cell), at), self._format("@"))

    def _fitted(self, text: str, at: int) -> str:
        """The text, or its start once all of it is in a row of another sheet."""
        from xlsxwriter.utility import xl_rowcol_to_cell

        if len(text) <= _PIECE_CHARACTERS or len(text.encode("utf-16-le")) <= 2 * _MAX_CELL_UNITS:
            return text
        rest = self._rest = self._rest or self._add(LONG_CELLS)
        starts = range(0, len(text), _PIECE_CHARACTERS)
        pieces = [text[start : start + _PIECE_CHARACTERS] for start in starts]
        for column, piece in enumerate([xl_rowcol_to_cell(self._row, at), *pieces]):
            rest.write_string(self.long_cells, column, piece, self._format("@"))
        self.long_cells += 1
        return f"{pieces[0]}… [all of it is in row {self.long_cells} of the sheet '{LONG_CELLS}']"


def _escaped(cell: object) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", str(cell))


def _is_exact(number: float) -> bool:
    return abs(number) < 10**EXCEL_DIGITS if isinstance(number, int) else math.isfinite(number)


def _is_excels(moment: datetime) -> bool:
    return moment >= _FIRST_DATE and moment.microsecond % 1000 == 0

"""The rows of an Excel workbook: which sheet holds the table, and where its header is."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import IO

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.chats import as_chat
from onnxmill.prompts.readers.columns import (
    PROMPT_COLUMNS,
    WantedColumns,
    column_key,
    distinct,
    quoted,
)
from onnxmill.prompts.readers.raw_row import (
    MAX_ROW_CHARACTERS,
    Note,
    RawRow,
    check_expansion,
    too_long,
)
from onnxmill.prompts.readers.workbook_cells import Cell, Sheet, SheetRow, address, open_sheets

_HEADER_SEARCH_ROWS = 50
_SAVE_AS = "Save it as .xlsx or CSV."
# A part of a ZIP archive that tells what else it is.
_OTHER_KINDS = {
    "xl/workbook.bin": f"a binary Excel workbook (.xlsb). {_SAVE_AS}",
    "META-INF/manifest.xml": f"an OpenDocument file (.ods). {_SAVE_AS}",
    "Index/Document.iwa": "a Numbers file. Export it as .xlsx or CSV.",
    "word/document.xml": "a Word file. Copy its table into a spreadsheet.",
}
# openpyxl has no error of its own for a damaged part.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError),
)
_RECALCULATE = "Open the workbook in a spreadsheet program, correct it if need be, and save it."


def read_workbook(
    stream: IO[bytes], wanted: WantedColumns, sheet_name: str | None, note: Note
) -> Iterator[RawRow]:
    with tempfile.TemporaryFile() as copy:  # ZIP keeps its index at the end
        shutil.copyfileobj(stream, copy)
        try:
            _check_archive(copy)
            if found := _find_table(open_sheets(copy), wanted, sheet_name, note):
                yield from _rows(*found, wanted, note)
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0][:200]
            raise BadInputError(f"It is a damaged Excel workbook ({cause}). {_SAVE_AS}") from None


def _check_archive(copy: IO[bytes]) -> None:
    size = copy.tell()
    with zipfile.ZipFile(copy) as archive:
        parts = {part.filename: part.file_size for part in archive.infolist()}
    for part, kind in _OTHER_KINDS.items():
        if part in parts:
            raise BadInputError(f"It is {kind}")
    if "[Content_Types].xml" not in parts:
        raise BadInputError("It is a ZIP archive. Unpack it, and give the folder.")
    check_expansion(sum(parts.values()), size, "Save it as CSV.")


def _find_table(
    sheets: list[Sheet], wanted: WantedColumns, name: str | None, note: Note
) -> tuple[Sheet, SheetRow] | None:
    """The sheet and its header. None if there is no cell at all."""
    if not sheets:
        raise BadInputError(f"It has no sheet that we can read, as in Strict Open XML. {_SAVE_AS}")
    candidates = [s for s in sheets if s.visible] if name is None else [_named(sheets, name)]
    heads = {s: head for s in candidates if (head := list(islice(s.rows(), _HEADER_SEARCH_ROWS)))}
    tables = [(s, header) for s, head in heads.items() if (header := _header(head, wanted))]
    if len(tables) > 1:
        names = quoted(sheet.name for sheet, _ in tables)
        raise BadInputError(f"The sheets {names} all have prompts. Choose one with --sheet.")
    if tables:
        sheet, header = tables[0]
        if others := [other.name for other in heads if other is not sheet]:
            note(f"Only the sheet {quoted([sheet.name])} is read, and not {quoted(others)}.")
        above = [cells for number, cells in heads[sheet] if number < header[0]]
        if sum(len(cells) >= len(header[1]) for cells in above) > 1:
            note(f"Row {header[0]} is taken as the header, so the rows above it are skipped.")
        return sheet, header
    if heads:
        raise _no_header(heads, sheets, wanted)
    return None


def _no_header(
    heads: dict[Sheet, list[SheetRow]], sheets: list[Sheet], wanted: WantedColumns
) -> BadInputError:
    widest = {s: max((cells for _, cells in head[:5]), key=len) for s, head in heads.items()}
    sheet = max(widest, key=lambda each: len(widest[each]))
    sentences = [str(wanted.refusal(list(_titles(widest[sheet]).values())))]
    if sheets[1:]:
        sentences += [
            f"That is the sheet {quoted([sheet.name])} of {quoted(s.name for s in sheets)}."
        ]
    if named := _rows_naming(heads[sheet], wanted):
        number = heads[sheet][named[0]][0]
        sentences += [f"If row {number} is the header and not a row, delete the rows above it."]
    return BadInputError(" ".join(sentences))


def _named(sheets: list[Sheet], name: str) -> Sheet:
    for spelling in (str, column_key):
        for sheet in sheets:
            if spelling(sheet.name) == spelling(name):
                return sheet
    names = quoted(sheet.name for sheet in sheets)
    raise BadInputError(f"It has no sheet {quoted([name])}. Give --sheet one of {names}.")


def _header(head: list[SheetRow], wanted: WantedColumns) -> SheetRow | None:
    """The first row that names the wanted columns. Rows above it are a title."""
    if not (named := _rows_naming(head, wanted)):
        return _header_over_chat(head) if wanted == PROMPT_COLUMNS else None
    at = named[0]
    # A title may be the very word "Prompt"; the real header then follows, and is wider.
    if at + 1 in named and len(head[at][1]) == 1 < len(head[at + 1][1]):
        at += 1
    return None if _lies_in_a_table(head, at) else head[at]


def _rows_naming(head: list[SheetRow], wanted: WantedColumns) -> list[int]:
    return [at for at, (_, cells) in enumerate(head) if wanted.is_among(_titles(cells).values())]


def _lies_in_a_table(head: list[SheetRow], at: int) -> bool:
    """Whether a row only happens to hold a column's name, right below others of its width."""
    number, cells = head[at]
    if not at or len(cells) == 1 or {"id", "custom_id"} & _keys(cells):
        return False
    above, cells_above = head[at - 1]
    return above == number - 1 and cells_above.keys() >= cells.keys()


def _header_over_chat(head: list[SheetRow]) -> SheetRow | None:
    for header, (_, below) in pairwise(head[:6]):
        if any(as_chat(cell.value) for cell in below.values()):
            return header
    return None


def _titles(cells: dict[int, Cell]) -> dict[int, str]:
    return {at: title for at, cell in cells.items() if (title := str(cell.value).strip())}


def _keys(cells: dict[int, Cell]) -> set[str]:
    return set(map(column_key, _titles(cells).values()))


def _names(header: dict[int, Cell]) -> dict[int, str]:
    titles = _titles(header)
    return dict(zip(titles, distinct(titles.values()), strict=True))


def _rows(sheet: Sheet, header: SheetRow, wanted: WantedColumns, note: Note) -> Iterator[RawRow]:
    first, names, keys = header[0] + 1, _names(header[1]), _keys(header[1])
    for number, cells in sheet.rows():
        if number < first:
            continue
        if _titles(cells) == names or (len(cells) == len(keys) > 1 and _keys(cells) == keys):
            spellings = {column_key(name): name for name in names.values()}  # the header again
            names = {at: spellings[column_key(title)] for at, title in _titles(cells).items()}
        else:
            yield _row(number, cells, names, wanted, note)
    if sheet.hidden_rows:
        note(f"Rows that are hidden or filtered out are read too: {sheet.hidden_rows:,}.")
    if tall := [area.coord for area in sheet.merged if first <= area.min_row < area.max_row]:
        note(f"Only the first row of merged cells has their value: {quoted(tall, 3)}.")


def _row(
    number: int, cells: dict[int, Cell], names: dict[int, str], wanted: WantedColumns, note: Note
) -> RawRow:
    if sum(len(str(cell.value)) for cell in cells.values()) > MAX_ROW_CHARACTERS:
        return too_long(f"row {number}")
    # A column without a name counts only where it holds something.
    names = {at: names.get(at) or f"column {at}" for at in sorted({*names, *cells})}
    fields, formatted, fault = dict.fromkeys(names.values()), {}, None
    for at, cell in cells.items():
        key = column_key(name := names[at])
        # A request takes only text for these, and a sheet makes a number of whatever it can.
        fields[name] = str(cell.value) if key in ("prompt", "system") else cell.value
        if cell.formatted:
            formatted[name] = cell.formatted
        if cell.fault and key in wanted.keys:
            fault = ("invalid_cell", f"{address(number, at)} holds {cell.fault}. {_RECALCULATE}")
        elif cell.fault:
            note(f"A cell of {quoted([name])} holds {cell.fault}, which is kept as text.")
    return RawRow(f"row {number}", fields, fault, tabular=True, formatted=formatted)

"""The rows of an input, in order: each has an id, and a request or the reason why it has none."""

import json
import logging
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field

from onnxmill.config.job import JobSettings
from onnxmill.engine.request import Request, RequestError
from onnxmill.errors import BadInputError
from onnxmill.prompts.files import BadFileError, InputFile, list_input
from onnxmill.prompts.misspellings import Misspellings
from onnxmill.prompts.readers.columns import column_key, quoted
from onnxmill.prompts.readers.detect import read_raw_rows
from onnxmill.prompts.readers.raw_row import FormattedNumber, Note, RawRow
from onnxmill.prompts.requests import TABLE_SETTINGS, RequestMaker
from onnxmill.prompts.template import as_text

MAX_ID_CHARACTERS = 1024
_OPENAI_KEYS = ("custom_id", "method", "url", "body")

logger = logging.getLogger(__name__)


class RowError(BaseModel):
    code: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: RequestError) -> "RowError":
        return cls(code=error.code, message=str(error), param=error.param)


class PromptRow(BaseModel):
    id: str
    file: str
    place: str
    request: Request | None = None
    fault: RowError | None = None
    columns: dict[str, Any] = {}
    is_openai_line: bool = False
    # As in `RawRow`. Only a job's planning needs the last two.
    formatted: dict[str, FormattedNumber] = {}
    separator: str | None = Field(None, exclude=True)
    arrow: Any = Field(None, exclude=True)

    @property
    def own_columns(self) -> dict[str, Any]:
        """The user's data: all of a row, but of an OpenAI line only what was added to it."""
        if not self.is_openai_line:
            return self.columns
        return {name: cell for name, cell in self.columns.items() if name not in _OPENAI_KEYS}

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"

    @property
    def line(self) -> int:
        return int(re.split("[ ,]", self.place)[1])


def read_rows(
    files: Sequence[InputFile], settings: JobSettings, limit: int | None = None
) -> Iterator[PromptRow]:
    maker = RequestMaker(settings)
    noted: set[str] = set()
    with closing(_Ids()) as ids:
        for file in files:
            name = _scrubbed(file.name)

            def note(text: str, name: str = name) -> None:
                if text not in noted:  # once, however many files share it
                    noted.add(text)
                    logger.warning("%s: %s", name, text)

            number, misspellings = 0, Misspellings()
            with file.open() as stream:
                raw_rows = read_raw_rows(
                    name, stream, maker.wanted, settings, note, file.names_classes
                )
                for number, raw_row in enumerate(islice(raw_rows, limit), start=1):
                    if not maker.chooses_columns:
                        misspellings.observe(raw_row)
                        if number == 1 and raw_row.tabular:
                            _note_settings(raw_row, note)
                    yield _row(name, number, raw_row, maker, ids, settings.id_column, note)
            if warning := misspellings.warning():
                logger.warning("%s: %s", name, warning)
            if limit is not None and (limit := limit - number) == 0:
                return


def read_requests(uri: str, limit: int | None = None) -> list[Request]:
    """The requests of a file that may have no bad row."""
    requests = []
    for row in read_rows(list_input(uri), JobSettings(), limit):
        if row.fault:
            raise BadFileError(f"{row.where}: {row.fault.message}")
        assert row.request is not None
        requests.append(row.request)
    return requests


def _row(
    file: str,
    number: int,
    raw_row: RawRow,
    maker: RequestMaker,
    ids: "_Ids",
    id_column: str | None,
    note: Note,
) -> PromptRow:
    # By the row's number, not its line's: a title or a blank row then changes no id or seed.
    typed_id = row_id(raw_row, id_column) or f"{file}#{number}"
    columns, is_openai_line = raw_row.fields, maker.is_openai_line(raw_row)
    if raw_row.fault:
        typed_id = _scrubbed(typed_id)
        # Otherwise its dates would become plain text, and with them their whole columns.
        if (scrubbed := _scrubbed(columns)) != columns:
            columns = scrubbed
    elif is_openai_line:
        columns = {name: value for name, value in columns.items() if name not in ("method", "url")}
    row = PromptRow(
        id=typed_id[:MAX_ID_CHARACTERS],
        file=file,
        place=raw_row.place,
        columns=columns,
        is_openai_line=is_openai_line,
        formatted=raw_row.formatted,
        separator=raw_row.separator,
        arrow=raw_row.arrow,
    )

    first = ids.claim(row.id, row.where)
    try:
        if raw_row.fault:
            raise RequestError(raw_row.fault[1], raw_row.fault[0])
        if id_column is not None:
            _require_id_column(raw_row, id_column)
        if len(typed_id) > MAX_ID_CHARACTERS:
            raise RequestError(f"The id has over {MAX_ID_CHARACTERS:,} characters.", param="id")
        if first:
            message = f"The id {quoted([row.id])} was already used in {first}. Give each its own."
            raise RequestError(message, "duplicate_custom_id", "custom_id")
        row.request = maker.make(raw_row, note)
    except RequestError as error:
        row.fault = RowError.of(error)
    return row


def row_id(row: RawRow, column: str | None = None) -> str | None:
    """The id that the user gave the row, as it was typed."""
    ids = {column_key(name): value for name, value in row.fields.items()}
    keys = ("custom_id", "id") if column is None else (column_key(column),)
    return next(filter(None, (as_text(ids.get(key)).strip() for key in keys)), None)


def _require_id_column(row: RawRow, column: str) -> None:
    """A table's rows all have the same columns, so there it is the file that is refused."""
    if column_key(column) not in map(column_key, row.fields):
        lack = f"no column {quoted([column])}, but {quoted(row.fields)}. Correct --id-column."
        if row.tabular:
            raise BadInputError(f"It has {lack}")
        raise RequestError(f"The row has {lack}", "missing_column")


def _note_settings(raw_row: RawRow, note: Note) -> None:
    names = [name for name in raw_row.fields if column_key(name) in TABLE_SETTINGS]
    if names:
        note(
            f"Read as settings of each row: {quoted(names)}. "
            "If they are only data, rename them, or give a job --prompt-column prompt."
        )


def _scrubbed(value: Any) -> Any:
    """The value with `?` for each byte that was not text, so that it can be stored."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


class _Ids:
    """Where each id was first seen. SQLite moves it to a temporary file as it grows."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000;"
            "CREATE TABLE seen (id TEXT PRIMARY KEY, place TEXT) WITHOUT ROWID"
        )

    def claim(self, id: str, place: str) -> str | None:
        """Where the id was seen before, if it was."""
        execute = self._database.execute
        if execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (id, place)).rowcount:
            return None
        return str(execute("SELECT place FROM seen WHERE id = ?", (id,)).fetchone()[0])

    def close(self) -> None:
        self._database.close()

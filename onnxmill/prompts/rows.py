"""The rows of an input, in order: each has an id, and a request or the reason why it has none."""

import json
import logging
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from pydantic import BaseModel

from onnxmill.config.job import JobSettings
from onnxmill.engine.request import Request, RequestError
from onnxmill.prompts.files import BadFileError, InputFile, list_input
from onnxmill.prompts.misspellings import Misspellings
from onnxmill.prompts.readers.columns import column_key, quoted
from onnxmill.prompts.readers.detect import read_raw_rows
from onnxmill.prompts.readers.raw_row import Note, RawRow
from onnxmill.prompts.requests import TABLE_SETTINGS, RequestMaker
from onnxmill.prompts.template import as_text

MAX_ID_CHARACTERS = 1024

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
                raw_rows = read_raw_rows(name, stream, maker.wanted, settings.encoding, note)
                for number, raw_row in enumerate(islice(raw_rows, limit), start=1):
                    if not maker.chooses_columns:
                        misspellings.observe(raw_row)
                        if number == 1 and raw_row.tabular:
                            _note_settings(raw_row, note)
                    yield _row(name, number, raw_row, maker, ids, note)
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
    file: str, number: int, raw_row: RawRow, maker: RequestMaker, ids: "_Ids", note: Note
) -> PromptRow:
    # By the row's number, not its line's: a title or a blank row then changes no id or seed.
    typed_id = row_id(raw_row) or f"{file}#{number}"
    columns = raw_row.fields
    if raw_row.fault:
        typed_id, columns = _scrubbed(typed_id), _scrubbed(columns)
    elif maker.is_openai_line(raw_row):
        columns = {name: value for name, value in columns.items() if name not in ("method", "url")}
    row = PromptRow(
        id=typed_id[:MAX_ID_CHARACTERS], file=file, place=raw_row.place, columns=columns
    )

    first = ids.claim(row.id, row.where)
    try:
        if raw_row.fault:
            raise RequestError(raw_row.fault[1], raw_row.fault[0])
        if len(typed_id) > MAX_ID_CHARACTERS:
            raise RequestError(f"The id has over {MAX_ID_CHARACTERS:,} characters.", param="id")
        if first:
            message = f"The id {quoted([row.id])} was already used in {first}. Give each its own."
            raise RequestError(message, "duplicate_custom_id", "custom_id")
        row.request = maker.make(raw_row, note)
    except RequestError as error:
        row.fault = RowError.of(error)
    return row


def row_id(row: RawRow) -> str | None:
    """The id that the user gave the row, as it was typed."""
    ids = {column_key(name): value for name, value in row.fields.items()}
    return as_text(ids.get("custom_id")).strip() or as_text(ids.get("id")).strip() or None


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

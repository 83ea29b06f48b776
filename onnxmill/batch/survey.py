"""What reading a job's input shows: the columns that its table will have, and their types."""

import logging
from typing import Any

from onnxmill.batch.job import ColumnType, JobIdentity
from onnxmill.batch.tables.arrow_cells import ArrowSurvey
from onnxmill.batch.tables.column_types import schema_fields, type_of, widened
from onnxmill.batch.tables.layout import MOST_ADDED_COLUMNS
from onnxmill.batch.tables.workbook import MAX_ROWS
from onnxmill.engine.request import Request
from onnxmill.prompts.files import BadFileError
from onnxmill.prompts.readers.columns import quoted
from onnxmill.prompts.rows import PromptRow

MAX_COLUMNS = 2000

logger = logging.getLogger(__name__)


class Survey:
    """It refuses an input whose table could not be written, before any row is answered."""

    def __init__(self, identity: JobIdentity) -> None:
        self._identity = identity
        self._warned = False
        self._rows = 0
        self._most_choices = 1
        self._columns: dict[str, ColumnType] = {}
        self._fields: dict[str, ColumnType] = {}
        self._separator: str | None = None
        self._arrow = ArrowSurvey()
        self.keeps_arrow = identity.format == "parquet" and identity.returns_columns

    def findings(self) -> dict[str, Any]:
        """As fields of `Job`."""
        return {
            "columns": self._columns,
            "most_choices": self._most_choices,
            "answer_fields": self._fields,
            "separator": self._separator or ",",
            "arrow_schema": self._arrow.stored_schema(),
        }

    def observe(self, row: PromptRow) -> PromptRow:
        """Returns the row with only what the job's files will need of it."""
        job = self._identity
        if request := row.request:
            self._most_choices = max(self._most_choices, request.n * (len(request.prompts) or 1))
            if request.model and not self._warned:
                self._check_model(request.model)
        if job.format != "xlsx":
            row.formatted = {}
        if job.format == "jsonl":
            row.columns = row.own_columns if job.returns_columns else {}
            return row
        self._observe_columns(row)
        if job.returns_columns:
            self._separator = self._separator or row.separator
            self._observe_schema(request)
        if self.keeps_arrow:
            self._arrow.observe(row)
        return row

    def _observe_columns(self, row: PromptRow) -> None:
        for name, cell in row.columns.items():
            is_plain_text = isinstance(cell, str) and not self._identity.returns_columns
            kind: ColumnType = "text" if is_plain_text else type_of(cell)
            self._columns[name] = widened(self._columns.get(name, "empty"), kind)
        if len(self._columns) > MAX_COLUMNS:
            raise BadFileError(
                f"By {row.where} there are over {MAX_COLUMNS:,} columns. Use --format jsonl."
            )
        self._rows += 1
        if self._identity.format == "xlsx" and self._rows > MAX_ROWS:
            raise BadFileError(
                f"By {row.where} there are more rows than the {MAX_ROWS:,} that an Excel sheet "
                "holds below its header. Use --format csv or parquet, or --limit."
            )

    def _observe_schema(self, request: Request | None) -> None:
        if request and request.json_schema and len(self._fields) <= MOST_ADDED_COLUMNS:
            for name, kind in schema_fields(request.json_schema).items():
                self._fields[name] = widened(self._fields.get(name, "empty"), kind)

    def _check_model(self, named: str) -> None:
        model = self._identity.model
        if named not in (model.requested, model.name, model.label):
            self._warned = True
            logger.warning(
                "Rows ask for the model %s, but --model decides: %s.", quoted([named]), model.label
            )

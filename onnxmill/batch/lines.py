"""The lines of `results.jsonl` and `errors.jsonl`, which are OpenAI's batch output lines."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxmill.batch.job import JobIdentity
from onnxmill.engine.completion import Completion
from onnxmill.errors import status_and_type
from onnxmill.prompts.rows import PromptRow, RowError


class OutputLine(NamedTuple):
    row: int  # its index in the input
    ok: bool
    line: bytes


@dataclass(frozen=True)
class LineFormatter:
    """Nothing here depends on when or where a row is answered, so any run writes the same bytes."""

    batch: str
    model: str
    created: int
    returns_columns: bool

    def result(self, index: int, row: PromptRow, completion: Completion) -> OutputLine:
        body = completion.body(f"{self.batch}_{index}", self.model, self.created)
        return OutputLine(index, True, self._line(index, row, 200, body))

    def error(self, index: int, row: PromptRow, fault: RowError) -> OutputLine:
        status, kind = status_and_type(fault.code)
        error = {
            "message": f"{row.where}: {fault.message}",
            "type": kind,
            "param": fault.param,
            "code": fault.code,
            "file": row.file,
            "line": row.line,
        }
        return OutputLine(index, False, self._line(index, row, status, {"error": error}))

    def _line(self, index: int, row: PromptRow, status: int, body: dict[str, Any]) -> bytes:
        name = f"{self.batch}_{index}"
        line: dict[str, Any] = {
            "id": f"batch_req_{name}",
            "custom_id": row.id,
            "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
            "error": None,
        }
        if self.returns_columns and (columns := row.own_columns):
            line["columns"] = columns
        text = json.dumps(line, ensure_ascii=False)
        # JSON allows these bare, but many line readers would cut the line at them.
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        return text.encode(errors="replace") + b"\n"


def row_index(line: bytes) -> int:
    """The index that ends the line's id. The id comes first, so the rest need not be parsed."""
    return int(line[: line.index(b'",')].rpartition(b"_")[2])


def line_formatter(job: JobIdentity) -> LineFormatter:
    created = int(job.created.timestamp())
    return LineFormatter(job.input_sha256[:12], job.model.label, created, job.returns_columns)

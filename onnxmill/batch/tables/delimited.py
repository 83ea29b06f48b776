"""`results.csv`"""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from onnxmill.batch.job import Job
from onnxmill.batch.tables.layout import FinishedBlock, Layout
from onnxmill.prompts.template import as_text

# Spreadsheets skip white space before a formula, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def write_csv(job: Job, layout: Layout, blocks: Iterable[FinishedBlock], path: Path) -> None:
    # Excel needs the mark to read UTF-8. Quoting all keeps another separator from starting a cell.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=job.separator, quoting=csv.QUOTE_ALL)
        writer.writerow(map(inert, layout.columns))
        for block in blocks:
            writer.writerows([inert(as_text(cell)) for cell in row] for row in layout.cells(block))


def inert(text: str) -> str:
    """Text that no spreadsheet will run. A plain signed number is safe as it is."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

"""`results.csv`, `.parquet` and `.xlsx`: the user's own columns, with the answer beside them."""

from collections.abc import Iterable
from pathlib import Path

from onnxmill.batch.job import Job
from onnxmill.batch.tables.delimited import write_csv
from onnxmill.batch.tables.layout import FinishedBlock, Layout
from onnxmill.batch.tables.parquet import write_parquet
from onnxmill.batch.tables.workbook import write_workbook


def write_table(job: Job, layout: Layout, blocks: Iterable[FinishedBlock], path: Path) -> list[str]:
    """Returns what the user should know of what the table could not hold."""
    if job.format == "xlsx":
        return layout.notes + write_workbook(job, layout, blocks, path)
    (write_csv if job.format == "csv" else write_parquet)(job, layout, blocks, path)
    return layout.notes

"""Small prompt files, and what their rows came to."""

import io
import json
from datetime import date

import pyarrow
import pyarrow.parquet
import xlsxwriter

from onnxmill.config.job import JobSettings
from onnxmill.prompts.files import list_input
from onnxmill.prompts.rows import read_rows
from onnxmill.store import open_storage


def rows_when_saved(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(list_input(str(folder / name)), JobSettings(**options)))


def parquet(content, **options):
    """From a list of rows, or from arrays by column."""
    make = pyarrow.Table.from_pylist if isinstance(content, list) else pyarrow.table
    pyarrow.parquet.write_table(make(content), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def arrow(table, make=pyarrow.ipc.new_stream, **options):
    with make(buffer := io.BytesIO(), table.schema, **options) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def labelled(prompts, labels):
    """A table whose `label` is a `ClassLabel`, as the `datasets` library marks one."""
    features = {"label": {"names": ["billing", "bug"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pyarrow.table({"prompt": prompts, "label": labels}, metadata=metadata)


def saved_dataset_dict(**splits):
    """The files of `DatasetDict.save_to_disk`, from a table for each split."""
    files, shard = (
        {"dataset_dict.json": json.dumps({"splits": list(splits)}).encode()},
        "data-00000-of-00001.arrow",
    )
    for split, table in splits.items():
        files[f"{split}/{shard}"] = arrow(table)
        files[f"{split}/state.json"] = json.dumps({"_data_files": [{"filename": shard}]}).encode()
        files[f"{split}/dataset_info.json"] = b'{"citation": "", "features": {}}'
    return files


def workbook(rows=None, **sheets):
    """A cell is a value, or a pair of a number or a date and its format. Text stays text."""
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as book:
        for name, content in (sheets or {"Sheet1": rows}).items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(content):
                for at, cell in enumerate(row):
                    cell = (cell, "dd/mm/yyyy") if isinstance(cell, date) else cell
                    if isinstance(cell, tuple):
                        sheet.write(number, at, cell[0], book.add_format({"num_format": cell[1]}))
                    else:
                        (sheet.write_string if isinstance(cell, str) else sheet.write)(
                            number, at, cell
                        )
    return buffer.getvalue()


def write_files(uri, files):
    for name, content in files.items():
        open_storage(uri).write(name, content)
    return str(uri)


def texts(rows):
    return [(r.id, r.fault.code if r.fault else r.request.messages[-1].content) for r in rows]


def asked(rows):
    return [text for _, text in texts(rows)]

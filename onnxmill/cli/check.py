"""`onnxmill check`"""

import json
import os
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from onnxmill.cli.flags import with_flags
from onnxmill.cli.generate import InputArgument
from onnxmill.cli.output import JsonOption, StoreOption, print_note
from onnxmill.config.files import validated
from onnxmill.config.job import JobParameters, JobSettings
from onnxmill.errors import BadInputError


@with_flags(JobParameters, [*JobSettings.model_fields, "limit"])
def check(
    input: InputArgument,
    model: Annotated[
        str | None, typer.Option(help="Also count tokens, and rows too long for this model.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    **flags: Any,
) -> None:
    """Print each request as an OpenAI batch line, and each error once on stderr."""
    from onnxmill.prompts.check import ErrorTally, RowCounts, batch_line, check_rows

    limit = flags.pop("limit")
    if limit is not None and limit < 1:
        raise BadInputError("--limit must be at least 1.")
    findings, errors = RowCounts(), ErrorTally()
    try:
        for row in check_rows(input, validated(JobSettings, flags, "check"), limit, model, store):
            findings.add(row)
            if row.fault:
                errors.add(row, row.fault)
            elif not as_json:
                print(batch_line(row))
        sys.stdout.flush()
    except BrokenPipeError:  # as in `check … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    finally:
        for error in errors.describe():
            print_note(error)
    if not findings.rows:
        raise BadInputError(f"{input} has no rows. Check that it is the file you meant.")
    print_note(findings.describe())
    if as_json:
        print(json.dumps(asdict(findings)))
    if findings.bad:
        raise typer.Exit(BadInputError.exit_code)

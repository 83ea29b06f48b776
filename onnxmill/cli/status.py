"""`onnxmill status`"""

import time
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from onnxmill.cli.output import JsonOption, print_note, print_result

if TYPE_CHECKING:
    from onnxmill.batch.status import Status

_WATCH_SECONDS = 10


def status(
    output: Annotated[str, typer.Argument(help="The job's folder or s3:// prefix.")],
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until the job ends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a job's rows done, errors, rate and time left, from storage alone."""
    from onnxmill.batch.status import job_status

    while (now := job_status(output)).state not in ("completed", "failed") and watch:
        print_note(_describe(now))
        time.sleep(_WATCH_SECONDS)
    print_result(asdict(now), _describe(now), as_json)


def _describe(now: "Status") -> str:
    if now.state == "planning":
        return "planning: the input is being read."
    nobody = "Nobody is working on it. Run the same command again to resume."
    if now.state == "idle" and not now.rows:
        return f"idle: it stopped while the input was being read. {nobody}"
    facts = [f"{now.done:,} of {now.rows:,} rows done", f"{now.errors:,} errors"]
    if now.rows_per_second:
        facts.append(f"{now.rows_per_second:,.2f} rows per second")
    if now.seconds_left:
        facts.append(f"{timedelta(seconds=round(now.seconds_left))} left")
    if now.seconds_since_save is not None:
        facts.append(f"last saved {timedelta(seconds=round(now.seconds_since_save))} ago")
    advice = nobody if now.state == "idle" else ""
    facts.append(f"with {now.model} on {now.kernels} kernels")
    return f"{now.state}: {', '.join(facts)}. {now.reason or advice}".rstrip()

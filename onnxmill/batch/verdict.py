"""When a job has too many errors to go on."""

from onnxmill.batch.job import Job

FEWEST_ROWS_JUDGED = 100
# Errors come back sooner than answers, and often in runs, so early ones are spread over this many.
_SAMPLE_ROWS = 1000


def reason_to_fail(job: Job, done: int, errors: int, max_error_rate: float) -> str | None:
    """`done` and `errors` include the unreadable rows, which are all known from the start."""
    if errors == job.rows:
        return f"No row was answered: all {job.rows:,} are errors."
    if job.rows < FEWEST_ROWS_JUDGED and max_error_rate > 0:
        return None
    readable = job.rows - job.unreadable
    sample = max(done - job.unreadable, min(readable, _SAMPLE_ROWS))
    expected = job.unreadable + (errors - job.unreadable) * readable / sample
    if expected / job.rows <= max_error_rate:
        return None
    return (
        f"{errors:,} of {job.rows:,} rows are errors, with {job.rows - done:,} not yet run: "
        f"a rate of {expected / job.rows:.1%}, above --max-error-rate {max_error_rate:g}."
    )

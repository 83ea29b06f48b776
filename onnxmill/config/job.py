"""What a user asks of a job. Each field is a flag and a flow parameter of the same name."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, Field, create_model, model_validator

from onnxmill.config.chat import ChatSettings
from onnxmill.config.declarations import Mark
from onnxmill.config.labels import comma_separated
from onnxmill.config.reading import Format, ReadingSettings
from onnxmill.config.runtime import RuntimeSettings, Store
from onnxmill.config.sampling import SamplingFields, as_row_default, or_object, or_one
from onnxmill.config.session import AFFINITIES

_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\\\": "\\"}


def with_line_breaks(typed: str) -> str:
    """A shell passes `\\n` on as two characters. Other backslashes stay, as in `\\end`."""
    return re.sub(r"\\[nrt\\]", lambda found: _ESCAPES[found[0]], typed)


# A job's `model` and `seed` are not those of its requests.
ROW_DEFAULTS = [name for name in SamplingFields.model_fields if name not in ("model", "seed")]

if TYPE_CHECKING:  # which cannot follow a class that is computed
    _RowDefaults = ReadingSettings
else:
    _fields = {name: as_row_default(name) for name in ROW_DEFAULTS}
    _RowDefaults = create_model("_RowDefaults", __base__=ReadingSettings, **_fields)


class JobSettings(ChatSettings, _RowDefaults):
    """All that can change an answer. A job keeps these for life."""

    seed: int = Field(0, description="With a row's id, it seeds each row that has no seed.")
    stop: Annotated[list[str] | None, or_one(str)] = Field(
        None, description=r"Text that ends an answer, such as \n. Repeatable."
    )
    logprobs: int | None = Field(None, description="List log-probabilities and N alternatives.")
    response_format: Annotated[str | None, or_object(Any)] = Field(
        None, description="json_object, or a JSON schema's text."
    )
    labels: Annotated[list[str] | None, comma_separated] = Field(
        None, description="Answer with one of these, and every one's probability: a,b,c."
    )


class JobRunOptions(RuntimeSettings):
    """How a job is run. These may differ between its runs, but not the version of the model."""

    model: str = Field(min_length=1, description="NAME, NAME:TAG, NAME@VERSION or a folder.")
    store: Store = None
    format: Format = Field("jsonl", description="Also write your columns with the answers.")
    max_error_rate: Annotated[float, Mark.SAME_RESULT] = Field(
        0.05, ge=0, le=1, description="Stop and fail above this share of error rows."
    )
    workers: Annotated[int | None, Mark.SAME_RESULT] = Field(
        None, ge=1, description="Processes on this machine. By default, as its size suggests."
    )
    scheduler: Annotated[str | None, Mark.SAME_RESULT] = Field(
        None, description="The address of a Dask scheduler to run on."
    )

    @model_validator(mode="after")
    def _check_pinning(self) -> Self:
        entries = self.session_options.session_config_entries if self.session_options else {}
        if (self.workers or 1) > 1 and AFFINITIES in entries:
            raise ValueError(
                f"{AFFINITIES} would pin all workers to the same processors. "
                "Remove it, or use one worker"
            )
        return self


class JobParameters(JobRunOptions, JobSettings):
    input: str = Field(min_length=1, description="A prompt file, or a folder or prefix of them.")
    output: str = Field(min_length=1, description="The job's folder or s3:// prefix.")
    # Whoever takes these from a user puts the file's text in `system`, by `with_system_text`.
    system_file: str | None = Field(None, description="A file that holds the system message.")
    limit: int | None = Field(None, ge=1, description="Answer only the first N rows.")
    retry_errors: bool = Field(False, description="Run the error rows of this output again.")
    overwrite: bool = Field(False, description="Replace the job that the output holds.")

    @property
    def settings(self) -> JobSettings:
        return JobSettings(**self.model_dump(include=set(JobSettings.model_fields)))


class DryRun(BaseModel):
    dry_run: bool = Field(False, description="Only estimate the tokens, memory and time.")

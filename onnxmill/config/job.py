"""What a user asks of a job. Each field is a flag and a flow parameter of the same name."""

import json
import re
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from onnxmill.config.runtime import RuntimeSettings
from onnxmill.config.session import AFFINITIES

Format: TypeAlias = Literal["jsonl", "csv", "parquet"]

_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\\\": "\\"}


def with_line_breaks(typed: str) -> str:
    """A shell passes `\\n` on as two characters. Other backslashes stay, as in `\\end`."""
    return re.sub(r"\\[nrt\\]", lambda found: _ESCAPES[found[0]], typed)


class JobSettings(BaseModel):
    """All that can change an answer. A job keeps these for life."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt_column: str | None = Field(None, description="The column that holds the prompt.")
    template: str | None = Field(None, description='A prompt over columns: "Sum up: {text}".')
    system: str | None = Field(None, description="A system message for chats that have none.")
    raw: bool = Field(False, description="Send simple prompts as they are, not as a user turn.")
    encoding: str | None = Field(None, description="The input's encoding, if it is not detected.")

    max_tokens: int | None = Field(None, description="The most tokens in an answer.")
    temperature: float | None = Field(None, description="0 is greedy; up to 2.")
    top_p: float | None = Field(None, description="Sample from this much of the probability.")
    top_k: int | None = Field(None, description="Sample from this many tokens.")
    min_p: float | None = Field(None, description="Drop tokens this far below the likeliest.")
    seed: int = Field(0, description="With a row's id, it seeds each row that has no seed.")
    n: int | None = Field(None, description="Answers per row.")
    num_beams: int | None = Field(None, description="Beam search with this many beams.")
    stop: list[str] | None = Field(
        None, description=r"Text that ends an answer, such as \n. Repeatable."
    )
    stop_token_ids: list[int] | None = Field(None, description="Tokens that end it. Repeatable.")
    frequency_penalty: float | None = Field(None, description="From -2 to 2.")
    presence_penalty: float | None = Field(None, description="From -2 to 2.")
    repetition_penalty: float | None = Field(None, description="1 is none.")
    logit_bias: str | None = Field(None, description='JSON by token id: {"42": -100}.')
    logprobs: int | None = Field(None, description="List log-probabilities and N alternatives.")
    echo: bool = Field(False, description="Repeat each raw prompt before its answer.")
    ignore_eos: bool = Field(False, description="Go on past the model's end token.")
    response_format: str | None = Field(None, description="json_object, or a JSON schema's text.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of answers.")
    parse_special_tokens: bool = Field(
        False, description="Read the chat template's own tokens out of messages and cells."
    )

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _one_as_a_list(cls, given: object) -> object:
        return [given] if isinstance(given, str | int) else given

    @field_validator("logit_bias", "response_format", mode="before")
    @classmethod
    def _object_as_json(cls, given: object) -> object:
        return json.dumps(given, default=str) if isinstance(given, dict) else given


class RunSettings(RuntimeSettings):
    """How a job is run. These may differ between its runs, but not the version of the model."""

    model: str = Field(min_length=1, description="NAME, NAME:TAG, NAME@VERSION or a folder.")
    store: str | None = Field(None, description="The registry: a folder or s3://bucket/prefix.")
    format: Format = Field("jsonl", description="Also write your columns with the answers.")
    max_error_rate: float = Field(
        0.05, ge=0, le=1, description="Stop and fail above this share of error rows."
    )
    workers: int | None = Field(
        None, ge=1, description="Processes on this machine. By default, as its size suggests."
    )
    scheduler: str | None = Field(None, description="The address of a Dask scheduler to run on.")

    @model_validator(mode="after")
    def _check_pinning(self) -> Self:
        entries = self.session_options.session_config_entries if self.session_options else {}
        if (self.workers or 1) > 1 and AFFINITIES in entries:
            raise ValueError(
                f"{AFFINITIES} would pin all workers to the same processors. "
                "Remove it, or use one worker"
            )
        return self


class JobParameters(JobSettings, RunSettings):
    input: str = Field(min_length=1, description="A prompt file, or a folder or prefix of them.")
    output: str = Field(min_length=1, description="The job's folder or s3:// prefix.")
    limit: int | None = Field(None, ge=1, description="Answer only the first N rows.")
    retry_errors: bool = Field(False, description="Run the error rows of this output again.")
    overwrite: bool = Field(False, description="Replace the job that the output holds.")

    @property
    def settings(self) -> JobSettings:
        return JobSettings(**self.model_dump(include=set(JobSettings.model_fields)))

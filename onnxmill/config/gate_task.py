"""One entry of a recipe's `gate.tasks`: prompts with known answers, and the scores to keep."""

from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from onnxmill.config.evaluate import Metric
from onnxmill.config.job import JobSettings

Share = Annotated[float, Field(ge=0, le=1)]


class GateTask(JobSettings):
    """Its other keys are a job's, and say how rows become requests."""

    prompts: str = Field(min_length=1, description="A prompt file, or a folder or prefix of them.")
    expected: str = Field(min_length=1, description="The column that holds the right answers.")
    name: str = Field(min_length=1, description="In reports. By default, the stem of `prompts`.")
    metric: Metric = Field("exact", description="How an answer is compared with the expected one.")
    min_score: Share | None = Field(None, description="The lowest score that passes.")
    max_drop: Share | None = Field(None, description="How far under PyTorch's the score may be.")
    system_file: str | None = Field(None, description="A file that holds the system message.")
    limit: int | None = Field(None, ge=1, description="Score only the first N rows.")
    temperature: float = Field(0.0, description="0 is greedy. From 0 to 2.")

    @property
    def judged_by(self) -> dict[str, Any]:
        """The keys that its result repeats."""
        return self.model_dump(include={"name", "metric", "min_score", "max_drop"})

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_file(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        stated = {key: value for key, value in keys.items() if value is not None}
        return {"name": PurePosixPath(str(keys.get("prompts"))).stem or "task", **stated}

    @field_validator(*JobSettings.model_fields, mode="before")
    @classmethod
    def _json_is_text(cls, value: Any) -> Any:
        # Our YAML leaves every value as text, so a schema's `false` and `5` would be lost.
        if any(isinstance(one, dict) for one in (value if isinstance(value, list) else [value])):
            raise ValueError("it must be text. If it begins with { or [, put it in single quotes")
        return value

"""The recipe's `calibration:` key."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

Method: TypeAlias = Literal["gptq", "rtn"]


class CalibrationSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    prompts: str | None = Field(
        None, description="A prompt file, local or on S3, to start from in place of ours."
    )
    tokens: int = Field(
        12_288,
        ge=1,
        description="How many tokens to calibrate on, if over twice the widest layer input.",
    )
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds the text that the model writes.")

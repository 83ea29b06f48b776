"""The recipe's `calibration:` key."""

from typing import Literal, TypeAlias

from pydantic import Field

from onnxmill.config.declarations import StrictKeys

Method: TypeAlias = Literal["gptq", "rtn"]


class CalibrationSettings(StrictKeys):
    prompts: str | None = Field(
        None, description="A prompt file, local or on S3, to start from in place of ours."
    )
    tokens: int = Field(
        12_288,
        ge=1,
        description="How many tokens to calibrate on, if over twice the widest layer input.",
    )
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds the text that the model writes.")

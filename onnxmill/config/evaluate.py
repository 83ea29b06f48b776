"""What a user asks of an evaluation. Each field is a flag and a flow parameter of the same name."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from onnxmill.config.job import JobParameters
from onnxmill.config.sampling import or_one

Metric: TypeAlias = Literal["exact", "number", "contains", "json"]


class EvaluateParameters(JobParameters):
    """A job's parameters, for several models and with the answers known."""

    model: Annotated[list[str], or_one(str)] = Field(  # type: ignore[assignment]
        min_length=1, description="NAME, NAME:TAG, NAME@VERSION or a folder. Repeatable."
    )
    expected: str = Field(min_length=1, description="The column that holds the right answers.")
    output: str = Field(min_length=1, description="A folder or s3:// prefix, for jobs and scores.")
    metric: Metric = Field("exact", description="How an answer is compared with the expected one.")
    pytorch: bool = Field(False, description="Also score the models' sources, with PyTorch.")
    temperature: float = Field(0.0, description="0 is greedy. From 0 to 2.")
    overwrite: bool = Field(False, description="Discard answers to another input or other flags.")

    def job(self, model: str, output: str) -> JobParameters:
        own = {"model": model, "output": output, "overwrite": False}
        shared = {name: getattr(self, name) for name in JobParameters.model_fields}
        return JobParameters(**shared | own)

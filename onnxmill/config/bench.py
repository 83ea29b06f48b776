"""What `onnxmill bench` measures."""

from pydantic import BaseModel, Field


class Workload(BaseModel):
    input_tokens: int = Field(128, ge=1, description="The length of each prompt.")
    new_tokens: int = Field(32, ge=1, description="The length of each answer.")
    batch_size: int = Field(1, ge=1, description="Requests that start together.")
    num_beams: int = Field(1, ge=1, description="Beams for each request; 1 is greedy.")
    warmup: int = Field(2, ge=0, description="Batches to run before measuring.")
    iterations: int = Field(10, ge=1, description="Batches to measure.")

"""How the engine uses the machine. These reach it as one value, from every command and flow."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from onnxmill.config.files import checked_by
from onnxmill.config.session import SessionSettings
from onnxmill.system.resources import parse_size

Size = Annotated[str, checked_by(parse_size)]


class RuntimeSettings(BaseModel):
    """The settings of each command that loads a model inherit these fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    threads: int | None = Field(
        None, ge=1, description="Threads per engine. By default OMP_NUM_THREADS, or its cores."
    )
    memory: Size | None = Field(None, description="The memory budget per engine, such as 8GB.")
    session_options: SessionSettings | None = Field(None, description="ONNX Runtime's options.")

    @field_validator("memory", mode="before")
    @classmethod
    def _bytes_as_text(cls, given: object) -> object:
        return str(given) if isinstance(given, int) else given

    @property
    def runtime(self) -> "RuntimeSettings":
        """These fields alone, without those that a subclass adds."""
        return RuntimeSettings(**self.model_dump(include=set(RuntimeSettings.model_fields)))

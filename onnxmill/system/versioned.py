"""The JSON files that onnxmill stores: each states its format, and is checked when read."""

import json
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from onnxmill.errors import OnnxmillError, refuse_newer


class Frozen(BaseModel):
    """Unknown keys are ignored, so that a later release can add some within the same format."""

    model_config = ConfigDict(frozen=True)


class Versioned(Frozen):
    # The newest that this release reads. A file is written in its own `format_version`.
    newest_format: ClassVar[int] = 1

    format_version: int = 1

    def encode(self) -> bytes:
        return f"{self.model_dump_json(indent=2)}\n".encode()

    @classmethod
    def decode(cls, data: bytes, name: object, *, damaged: OnnxmillError) -> Self:
        """Refuses a newer format, calling the file `name`. Any other fault raises `damaged`."""
        try:
            fields = json.loads(data)
            refuse_newer(fields, cls.newest_format, name)
            return cls.model_validate(fields)
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged from error

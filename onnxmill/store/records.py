"""The small JSON files of the registry: each states its format, and is checked when read."""

import json
from datetime import UTC, datetime
from typing import Self

from pydantic import BaseModel, ConfigDict

from onnxmill.errors import refuse_newer
from onnxmill.store.storage import DamagedObjectError, MissingObjectError, Storage

FORMAT_VERSION = 1


def now() -> datetime:
    return datetime.now(UTC)


class Frozen(BaseModel):
    """Unknown keys are ignored, so that a later release can add some within the same format."""

    model_config = ConfigDict(frozen=True)


class StoredDocument(Frozen):
    format_version: int = FORMAT_VERSION

    def write(self, storage: Storage, key: str) -> None:
        storage.write(key, f"{self.model_dump_json(indent=2)}\n".encode())

    @classmethod
    def read(cls, storage: Storage, key: str) -> Self | None:
        """None if there is no such object."""
        try:
            stored = json.loads(storage.read(key))
            refuse_newer(stored, FORMAT_VERSION, storage.uri(key))
            return cls.model_validate(stored)
        except MissingObjectError:
            return None
        except (ValueError, TypeError, RecursionError) as error:
            raise DamagedObjectError(
                f"{storage.uri(key)} is damaged. Restore it from a backup, or delete it and "
                "repeat the command that made it."
            ) from error

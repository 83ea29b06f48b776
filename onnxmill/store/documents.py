"""The small JSON files of the registry."""

from datetime import UTC, datetime
from typing import Self

from onnxmill.store.storage import DamagedObjectError, MissingObjectError, Storage
from onnxmill.system.versioned import Versioned


def now() -> datetime:
    return datetime.now(UTC)


class StoredDocument(Versioned):
    def write(self, storage: Storage, key: str) -> None:
        storage.write(key, self.encode())

    @classmethod
    def read(cls, storage: Storage, key: str) -> Self | None:
        """None if there is no such object."""
        damaged = DamagedObjectError(
            f"{storage.uri(key)} is damaged. Restore it from a backup, or delete it and "
            "repeat the command that made it."
        )
        try:
            return cls.decode(storage.read(key), storage.uri(key), damaged=damaged)
        except MissingObjectError:
            return None

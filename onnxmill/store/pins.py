"""Notes that say "this version is in use", which `prune` respects."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import AwareDatetime

from onnxmill.config.names import check_name, check_version
from onnxmill.errors import OnnxmillError, PassingFaultError
from onnxmill.store.documents import StoredDocument, now
from onnxmill.store.manifest import fingerprint
from onnxmill.store.storage import Storage, tidying

_PIN_KEY = re.compile(r"pins/[^/]+/[0-9a-f]{16}-[0-9a-f]{16}\.json")


class Pin(StoredDocument):
    # A job's pin lasts until the job ends; a writer's lapses, since the writer may have died.
    kind: Literal["job", "writer"]
    # The job's output URI, or a random name for a writer.
    holder: str
    version: str
    time: AwareDatetime


@dataclass(frozen=True)
class Pins:
    """They lie outside `models/`, so batch workers need no right to write there."""

    store: Storage

    def add(self, name: str, version: str, holder: str, kind: Literal["job", "writer"]) -> None:
        pin = Pin(kind=kind, holder=holder, version=version, time=now())
        pin.write(self.store, _key(name, version, holder))

    def remove(self, name: str, version: str, holder: str) -> None:
        self.store.delete(_key(name, version, holder))

    def of(self, name: str) -> list[Pin]:
        entries = self.store.list(f"pins/{check_name(name)}")
        keys = (entry.key for entry in entries if _PIN_KEY.fullmatch(entry.key))
        return [pin for key in keys if (pin := Pin.read(self.store, key))]

    @contextmanager
    def writing(self, name: str, version: str) -> Iterator[None]:
        """Keep `prune` away while the version is being published or tagged."""
        holder = secrets.token_hex(8)
        self.add(name, version, holder, "writer")
        try:
            yield
        except OnnxmillError as error:
            # After an outage the pin is left to lapse: removing it would mean waiting again.
            if not isinstance(error, PassingFaultError):
                with suppress(OnnxmillError):
                    self.remove(name, version, holder)
            raise
        with tidying(f"A pin keeps `models prune` away from {name}@{version} for a day."):
            self.remove(name, version, holder)


def _key(name: str, version: str, holder: str) -> str:
    holder_id = fingerprint(holder=holder.rstrip("/"))[:16]
    return f"pins/{check_name(name)}/{check_version(version)}-{holder_id}.json"

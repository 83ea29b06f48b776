"""One small note for each source, of what it held when we last looked."""

from contextlib import suppress

from onnxmill.errors import OnnxmillError
from onnxmill.store.documents import StoredDocument
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import fingerprint
from onnxmill.system.paths import cache_dir


class Memo(StoredDocument):
    revision: str
    # For each file, whatever tells its content: a stamp in a folder, a SHA-256 on the Hub.
    files: dict[str, str | None]
    # In bytes, where the Hub has stated them.
    sizes: dict[str, int] = {}  # noqa: RUF012 - pydantic copies defaults


def recall(source: str) -> Memo | None:
    with suppress(OnnxmillError):
        return Memo.read(*_place(source))
    return None


def remember(source: str, memo: Memo) -> None:
    # A note only saves time, so a cache that cannot be written is no reason to fail.
    with suppress(OnnxmillError):
        memo.write(*_place(source))


def _place(source: str) -> tuple[FolderStorage, str]:
    return FolderStorage(cache_dir() / "sources"), f"{fingerprint(source=source)[:32]}.json"

"""Keeps an artifact that was built but not published, so that the next run need not build it.

That covers a refusal, and a run that died in the gate or the upload.
"""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from onnxmill.store.locks import locked
from onnxmill.store.storage import AccessError
from onnxmill.store.work import lock_of, remove_if_unused

_PREFIX = "onnxmill-build-"
# Each can be as large as a model.
_MOST_KEPT = 2
_LONGEST_KEPT = timedelta(days=7)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    folder: Path

    @property
    def artifact(self) -> Path:
        """It exists only when it is complete."""
        return self.folder / "artifact"

    @property
    def partial(self) -> Path:
        return self.folder / "partial"

    @property
    def checkpoints(self) -> Path:
        """What the next run needs to go on with an artifact that is still partial."""
        return self.folder / "checkpoints"

    def refusal(self, gate_fingerprint: str) -> Path:
        """Where the report goes if that gate refuses this build."""
        return self.folder / f"refused-{gate_fingerprint[:16]}"

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields an empty folder, which becomes the artifact if the block ends well."""
        for stale in {*self.folder.glob("*")} - {self.checkpoints}:
            shutil.rmtree(stale)
        self.partial.mkdir(parents=True)
        yield self.partial
        self.partial.rename(self.artifact)
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def held_build(parent: Path, fingerprint: str) -> Iterator[Build]:
    """The place for this fingerprint's build, which no other process touches during the block."""
    build = Build(parent / f"{_PREFIX}{fingerprint[:24]}")
    lock = lock_of(build.folder)
    with ExitStack() as stack:
        if not stack.enter_context(locked(lock, wait=False)):
            logger.info("Waiting for another export of the same model on this machine.")
            stack.enter_context(locked(lock))
        try:
            _sweep(parent, spare=build.folder)
            yield build
        finally:
            shutil.rmtree(build.partial, ignore_errors=True)
            with suppress(OSError):
                build.folder.rmdir()  # which fails if something is kept
            if not build.folder.exists():
                lock.unlink(missing_ok=True)


def _sweep(parent: Path, spare: Path) -> None:
    ages = {}
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(FileNotFoundError):  # another process is sweeping too
            if folder.is_dir() and folder != spare:
                ages[folder] = timedelta(seconds=time.time() - folder.stat().st_mtime)
    for newer, folder in enumerate(sorted(ages, key=ages.__getitem__), start=1):
        # In a shared folder, some belong to other users.
        with suppress(AccessError, PermissionError):
            wanted = newer < _MOST_KEPT and ages[folder] < _LONGEST_KEPT
            build = Build(folder)
            if not wanted or (build.partial.exists() and not build.checkpoints.exists()):
                remove_if_unused(folder)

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
# Raise it when the gate's rules or advice change, so that stored refusals are ignored.
_GATE_RULES = 2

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
        return self.folder / f"refused-{_GATE_RULES}-{gate_fingerprint[:16]}"

    @contextmanager
    def writing(self, afresh: bool = False) -> Iterator[Path]:
        """Yields an empty folder, which becomes the artifact if the block ends well.

        Until then an earlier artifact and its verdicts stay. `afresh` hides earlier checkpoints.
        """
        old_artifact, old_checkpoints = (
            self.folder / "old-artifact",
            self.folder / "old-checkpoints",
        )
        _remove(self.partial, old_artifact)
        self.partial.mkdir(parents=True)
        if afresh and self.checkpoints.exists():
            _remove(old_checkpoints)
            self.checkpoints.rename(old_checkpoints)
        try:
            yield self.partial
        except BaseException:
            if old_checkpoints.exists() and not any(self.checkpoints.glob("*")):
                old_checkpoints.replace(self.checkpoints)
            raise
        _remove(*self.folder.glob("refused-*"))
        if self.artifact.exists():
            self.artifact.rename(old_artifact)
        self.partial.rename(self.artifact)
        _remove(old_artifact, old_checkpoints, self.checkpoints)

    def discard_checkpoints(self) -> None:
        _remove(self.checkpoints)

    def discard(self) -> None:
        _remove(self.folder)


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
            _sweep(parent, build, others=_MOST_KEPT)
            yield build
        finally:
            _remove(build.partial)
            with suppress(OSError):
                build.folder.rmdir()  # which fails if something is kept
            if build.folder.exists():
                # Only a build that is itself kept takes an older one's place.
                _sweep(parent, build, others=_MOST_KEPT - 1)
            else:
                lock.unlink(missing_ok=True)


def _sweep(parent: Path, held: Build, others: int) -> None:
    ages = {}
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(FileNotFoundError):  # another process is sweeping too
            # Every build of ours has its lock file, and a user's folder of such a name has none.
            if folder.is_dir() and folder != held.folder and lock_of(folder).exists():
                ages[folder] = timedelta(seconds=time.time() - folder.stat().st_mtime)
    for newer, folder in enumerate(sorted(ages, key=ages.__getitem__)):
        # In a shared folder, some belong to other users.
        with suppress(AccessError, PermissionError, FileNotFoundError):
            wanted = newer < others and ages[folder] < _LONGEST_KEPT
            if not wanted or list(folder.iterdir()) == [Build(folder).partial]:
                remove_if_unused(folder)


def _remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)

"""A model or a data set on the Hugging Face Hub, fetched by the Hub's client into its cache."""

import errno
import inspect
import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.progress import Progress, silent
from onnxmill.source.files import (
    ADAPTER_CONFIG,
    CONFIG,
)
from onnxmill.source.hub_leftovers import noted_download
from onnxmill.source.memo import Memo, recall, remember
from onnxmill.store.disk import explained, file_sha256

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT_SECONDS = 30
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"

Kind: TypeAlias = Literal["model", "dataset"]


@dataclass(frozen=True)
class HubRepo:
    origin: str
    revision: str
    # Every file of the commit, with its SHA-256 where the Hub gives one.
    files: dict[str, str | None]
    sizes: dict[str, int]
    kind: Kind = "model"

    @classmethod
    def at(cls, repo: str, revision: str, kind: Kind) -> Self:
        listing = _listing(repo, revision, kind)
        return cls(repo, listing.revision, listing.files, listing.sizes, kind)

    @property
    def snapshot(self) -> Path:
        """Where the client keeps the files that were fetched."""
        folder = repo_folder_name(repo_id=self.origin, repo_type=self.kind)
        return Path(constants.HF_HUB_CACHE, folder, "snapshots", self.revision)

    def read(self, name: str) -> bytes:
        return self.fetch(name).read_bytes()

    def is_cached(self, name: str) -> bool:
        path = try_to_load_from_cache(
            self.origin, name, revision=self.revision, repo_type=self.kind
        )
        return isinstance(path, str)

    def fetch(self, name: str, progress: Progress = silent) -> Path:
        """The file in the Hub's cache. The client checks only its size, so we check its hash."""
        for again in (False, True):
            with (
                noted_download() as on_start,
                _explained_for(self.origin, self.revision, self.kind),
            ):
                bar = _bar_options(f"Downloading {name}", progress, on_start)
                options = {"revision": self.revision, "repo_type": self.kind, **bar}
                path = Path(hf_hub_download(self.origin, name, force_download=again, **options))
            expected = self.files[name]
            if not expected or file_sha256(path) == expected:
                return path.absolute()
        raise PassingFaultError(
            f"{name} of {self.origin} arrived twice with the wrong SHA-256. "
            "Check any proxy or mirror (HF_ENDPOINT), then run again."
        )


def _bar_options(activity: str, progress: Progress, on_start: Callable[[], None]) -> dict[str, Any]:
    """Have the client tell `progress`, and not draw a bar of its own. Old ones cannot."""
    if "tqdm_class" not in inspect.signature(hf_hub_download).parameters:
        return {}

    class Relay(tqdm):
        monitor_interval = 0  # or each such class leaves a thread behind

        def __init__(self, **options: Any) -> None:
            on_start()
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(**options)  # type: ignore[no-untyped-call]

        def display(self, *arguments: object, **options: object) -> None:
            progress(activity, int(self.n), int(self.total or 0))

    return {"tqdm_class": Relay}


def _listing(repo: str, revision: str, kind: Kind) -> Memo:
    key = f"{constants.ENDPOINT}/{_page(repo, kind)}@{revision}"
    known = recall(key)
    if known and _COMMIT.fullmatch(revision):
        return known
    try:
        with _explained_for(repo, revision, kind):
            describe = HfApi().model_info if kind == "model" else HfApi().dataset_info
            info = describe(
                repo, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
            )
    except (_UnreachableError, _OfflineError):
        known = known or (_cached_snapshot(repo, revision) if kind == "model" else None)
        if known is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning(
                "The Hub cannot be reached; using %s as it was at commit %s.", repo, known.revision
            )
        return known
    if not _COMMIT.fullmatch(info.sha or ""):
        raise OnnxmillError(f"The Hub named no commit for {repo}. Check HF_ENDPOINT.")
    files = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    listing = Memo(revision=info.sha, files=files, sizes=sizes)
    remember(key, listing)
    return listing


def _page(repo: str, kind: Kind) -> str:
    return repo if kind == "model" else f"datasets/{repo}"


def _cached_snapshot(repo: str, revision: str) -> Memo | None:
    """What another program, such as transformers, has left in the Hub's cache."""
    for name in (CONFIG, ADAPTER_CONFIG):
        if isinstance(config := try_to_load_from_cache(repo, name, revision=revision), str):
            folder = Path(config).parent
            return Memo(revision=folder.name, files={path.name: None for path in folder.iterdir()})
    return None


class _UnreachableError(PassingFaultError):
    """The Hub gave no answer, or it is out of order."""


class _OfflineError(OnnxmillError):
    """The Hub may not be asked, and waiting would not change that."""


@contextmanager
def _explained_for(repo: str, revision: str, kind: Kind) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            with explained(Path(constants.HF_HUB_CACHE)):
                raise
        raise _explain(error, repo, revision, kind) from error


def _explain(error: BaseException, repo: str, revision: str, kind: Kind) -> OnnxmillError:
    # When a file's HEAD fails, the client reports only that the file is not cached.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError) and kind == "model":
        return BadInputError(
            f"{repo!r} is not a recipe, a folder, an s3:// prefix or a Hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if isinstance(error, errors.GatedRepoError):
        return BadInputError(
            f"{repo} is gated. Ask for access at https://huggingface.co/{_page(repo, kind)}. "
            f"{_LOG_IN}, with the account that was given it."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return BadInputError(f"{repo} has no revision {revision!r}. Name a branch, tag or commit.")
    if isinstance(error, errors.HFValidationError):
        return BadInputError(f"{repo!r} is not the name of a data set. Check the spelling.")
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        absent = f"{repo} is no folder here, and the Hub has no such model"
        return BadInputError(
            f"{absent if kind == 'model' else f'The Hub has no data set {repo}'} that you may read "
            f"(HTTP {status}). Check the spelling. If it is private: {_LOG_IN}."
        )
    if constants.HF_HUB_OFFLINE:
        return _OfflineError(
            f"{repo} is not wholly in the Hub's cache, and HF_HUB_OFFLINE is set. Unset it."
        )
    # The client's network errors differ by release: it has used three HTTP libraries.
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    instead = "export a local copy of the model" if kind == "model" else "give a local copy"
    return _UnreachableError(
        f"Cannot fetch {repo} from {constants.ENDPOINT}: {cause}. "
        f"Check the network, any proxy and HF_ENDPOINT, or {instead}."
    )

"""Where onnxmill keeps its files on this machine."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def default_store() -> str:
    """The registry's folder or `s3://` prefix, when no `--store` names one."""
    return os.environ.get("ONNXMILL_STORE") or str(user_data_path("onnxmill") / "store")


def cache_dir() -> Path:
    """Everything under it can be fetched or computed again."""
    chosen = os.environ.get("ONNXMILL_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("onnxmill")


def work_dir() -> Path:
    """Scratch space. It is not under /tmp, which is often small or held in memory."""
    return cache_dir() / "work"


def is_folder_reference(ref: str) -> bool:
    """Whether a model reference can only mean a folder, and no name in a store."""
    return "/" in ref or ref.startswith((".", "~"))

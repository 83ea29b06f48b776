"""A folder or an S3 prefix behind one small interface, and the model registry on top of it."""

import re
from pathlib import Path

from onnxmill.errors import BadInputError
from onnxmill.store.folder import FolderStorage
from onnxmill.store.storage import (
    AccessError,
    DamagedObjectError,
    Entry,
    MissingObjectError,
    ObjectChangedError,
    Storage,
)

__all__ = [
    "AccessError",
    "DamagedObjectError",
    "Entry",
    "MissingObjectError",
    "ObjectChangedError",
    "Storage",
    "is_remote",
    "open_storage",
    "split_uri",
]

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?P<rest>.*)", re.DOTALL)


def is_remote(uri: str | Path) -> bool:
    return str(uri).lower().startswith("s3://")


def open_storage(uri: str | Path) -> Storage:
    """The storage at a folder or at `s3://bucket/prefix`. Nothing is contacted or created yet."""
    url = _URL.fullmatch(str(uri))
    if url is None:
        return FolderStorage(_local_path(uri))
    if not is_remote(uri):
        raise BadInputError(
            f"Cannot use {uri}: {url['scheme']}:// is not supported. Give a local path or "
            "s3://bucket/prefix; AWS_ENDPOINT_URL selects a server other than AWS."
        )
    # boto3 is slow to import, and local work never needs it.
    from onnxmill.store.s3 import S3Storage

    bucket, _, prefix = url["rest"].partition("/")
    return S3Storage(bucket, prefix.rstrip("/"))


def split_uri(uri: str | Path) -> tuple[Storage, str]:
    """One file's storage and key. The key is empty for a bucket or the root folder."""
    if _URL.fullmatch(str(uri)) is None:
        path = _local_path(uri)
        return FolderStorage(path.parent), path.name
    whole = open_storage(uri)
    parent, _, key = whole.uri().rpartition("/")
    return (whole, "") if parent == "s3:/" else (open_storage(parent), key)


def _local_path(uri: str | Path) -> Path:
    if not str(uri) or "\0" in str(uri):
        raise BadInputError(f"{str(uri)!r} is not a path. Give a folder or s3://bucket/prefix.")
    path = Path(uri).expanduser().absolute()
    if ".." not in path.parts:
        return path
    # A link keeps its own name, whose suffix says how to read it.
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name

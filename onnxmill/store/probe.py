"""A quick look at whether a location can be used, for commands that would find out much later."""

import os
from contextlib import suppress

from onnxmill.errors import OnnxmillError, PassingFaultError
from onnxmill.store import open_storage
from onnxmill.store.disk import explained
from onnxmill.store.folder import FolderStorage

_SECONDS = 3


def storage_fault(uri: str) -> str | None:
    """The cause and the remedy, if the location cannot be listed. It waits out no outage.

    A folder or a prefix that does not exist yet is fine. Nothing is written.
    """
    try:
        storage = open_storage(uri)
        if isinstance(storage, FolderStorage):
            _look_into(storage)
        else:
            _list_once(storage.uri())
    except OnnxmillError as fault:
        return str(fault)
    return None


def _look_into(folder: FolderStorage) -> None:
    with explained(folder.root), suppress(FileNotFoundError):
        os.scandir(folder.root).close()


def _list_once(uri: str) -> None:
    # boto3 is slow to import, and local work never needs it.
    from onnxmill.store.s3_connection import new_client
    from onnxmill.store.s3_errors import REQUEST_ERRORS, explain, is_passing

    bucket, _, prefix = f"{uri}/".removeprefix("s3://").partition("/")
    s3 = new_client(connect_timeout=_SECONDS, read_timeout=_SECONDS)
    try:
        s3.list_objects_v2(Bucket=bucket, Prefix=prefix, Delimiter="/", MaxKeys=1)
    except REQUEST_ERRORS as error:
        if not is_passing(error):
            raise explain(error, uri) from error
        raise PassingFaultError(
            f"S3 at {s3.meta.endpoint_url} does not answer for {uri} ({error}). "
            "Check the server and AWS_ENDPOINT_URL."
        ) from error

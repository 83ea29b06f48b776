"""One boto3 client per process, which waits out passing failures and picks up rotated keys."""

import functools
import logging
import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.store.s3_errors import (
    REQUEST_ERRORS,
    explain,
    is_denial,
    is_passing,
    lacks_valid_keys,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
logger = logging.getLogger(__name__)

# A server that has answered is worth waiting for. One that never has is more likely a wrong
# address, with someone at the terminal.
OUTAGE_SECONDS = 900.0
FIRST_CONTACT_SECONDS = 15.0
_LONGEST_PAUSE_SECONDS = 10.0

_KEY_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}


def is_directory_bucket(bucket: str) -> bool:
    """AWS reserves these endings for S3 Express One Zone's buckets and their access points."""
    return bucket.endswith(("--x-s3", "--xa-s3"))


def new_client(connect_timeout: float = 10, read_timeout: float = 60) -> "S3Client":
    """A client that tries each request once, with the settings and keys that are in force now."""
    config = Config(
        # `Connection.call` retries, because boto3 does not cover a body that breaks in mid-read.
        retries={"total_max_attempts": 1},
        connect_timeout=connect_timeout,
        read_timeout=read_timeout,
        max_pool_connections=32,
        # Many S3 servers refuse boto3's default checksums, or store them inside the object.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return boto3.Session().client("s3", config=config)
    except (BotoCoreError, ValueError) as error:
        raise BadInputError(
            f"The S3 settings are wrong: {error}. Check AWS_PROFILE, AWS_ENDPOINT_URL and "
            "the other AWS variables."
        ) from error


class Connection:
    def __init__(self) -> None:
        self._key_files = _key_file_stamps()
        self._client = new_client()
        self._renewal = threading.Lock()
        self._has_answered = False
        self._was_let_in = False

    def call(self, uri: str, request: Callable[["S3Client"], T]) -> T:
        """Run `request`, again and again while the failure is one that passes."""
        failing_since = None
        pause = 0.1
        while True:
            client = self._client
            try:
                result = request(client)
            except REQUEST_ERRORS as error:
                self._has_answered |= isinstance(error, ClientError)
                if is_denial(error) and self._renew_keys(refused=client):
                    continue
                if not (is_passing(error) or self._awaits_new_keys(error)):
                    raise explain(error, uri) from error
                failing_since = failing_since or time.monotonic()
                waited = time.monotonic() - failing_since
                if waited >= self._patience():
                    raise self._given_up(error, uri, waited) from error
                if pause > 1:
                    awaited = "waiting" if is_passing(error) else "waiting for new AWS keys"
                    logger.warning("S3 has been failing for %.0f s; %s. %s", waited, awaited, error)
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._has_answered = self._was_let_in = True
                return result

    def _renew_keys(self, refused: "S3Client") -> bool:
        """Whether there is a newer client to try. boto3 reads a file's keys only once.

        Keys are kept until they are refused: new ones can take a while to become valid.
        """
        with self._renewal:
            stamps = _key_file_stamps()
            if self._client is refused and stamps != self._key_files:
                with suppress(BadInputError):  # The file may be half written.
                    self._client, self._key_files = new_client(), stamps
            return self._client is not refused

    def _awaits_new_keys(self, error: Exception) -> bool:
        """Whoever rotates the keys may be late, or half-way. Variables cannot change under us."""
        if not self._was_let_in or os.environ.get("AWS_ACCESS_KEY_ID"):
            return False
        unreadable = is_denial(error) and _key_file_stamps() != self._key_files
        return unreadable or lacks_valid_keys(error)

    def _given_up(self, error: Exception, uri: str, waited: float) -> OnnxmillError:
        if not is_passing(error):
            return explain(error, uri)
        return PassingFaultError(
            f"S3 at {self._client.meta.endpoint_url} failed for {waited:.0f} s on "
            f"{uri}: {error}. Check the server and AWS_ENDPOINT_URL, then run again."
        )

    def _patience(self) -> float:
        chosen = os.environ.get("ONNXMILL_OUTAGE_SECONDS")
        if not chosen:
            return OUTAGE_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS
        try:
            return float(chosen)
        except ValueError:
            raise BadInputError(
                f"ONNXMILL_OUTAGE_SECONDS is {chosen!r}; it must be a number, such as 900."
            ) from None


def connection() -> Connection:
    """The shared connection. A forked child, or a change of AWS variables, gets a new one."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _connection_for(os.getpid(), settings)


@functools.lru_cache(maxsize=4)
def _connection_for(pid: int, settings: frozenset[tuple[str, str]]) -> Connection:
    return Connection()


def _key_file_stamps() -> dict[str, tuple[int, int, int]]:
    stamps = {}
    for variable, default in _KEY_FILES.items():
        # `expanduser` raises the second for a user who has no home folder.
        with suppress(OSError, RuntimeError):
            status = Path(os.environ.get(variable, default)).expanduser().stat()
            stamps[variable] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps

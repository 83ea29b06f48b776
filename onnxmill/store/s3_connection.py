"""One boto3 client per process: which failures are waited out, and what the others mean."""

import functools
import logging
import os
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import boto3
import urllib3.exceptions
from botocore import exceptions as boto_errors
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.store.storage import AccessError, MissingObjectError, ObjectChangedError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
logger = logging.getLogger(__name__)

# A server that has answered is worth waiting for. One that never has is more likely a wrong
# address, with someone at the terminal.
OUTAGE_SECONDS = 900.0
FIRST_CONTACT_SECONDS = 15.0
_LONGEST_PAUSE_SECONDS = 10.0

_NETWORK_ERRORS = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
_CREDENTIAL_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
_FULL_CODES = {"QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"}

_CONFIG = Config(
    # `Connection.call` retries, because boto3 does not cover a body that breaks in mid-read.
    retries={"total_max_attempts": 1},
    connect_timeout=10,
    max_pool_connections=32,
    # Many S3 servers refuse boto3's default checksums, or store them inside the object.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class Connection:
    def __init__(self) -> None:
        try:
            self._client = boto3.Session().client("s3", config=_CONFIG)
        except (BotoCoreError, ValueError) as error:
            raise BadInputError(
                f"The S3 settings are wrong: {error}. Check AWS_PROFILE, AWS_ENDPOINT_URL and "
                "the other AWS variables."
            ) from error
        self._has_answered = False

    def call(self, uri: str, request: Callable[["S3Client"], T]) -> T:
        """Run `request`, again and again while the failure is one that passes."""
        failing_since = None
        pause = 0.1
        while True:
            try:
                result = request(self._client)
            except (BotoCoreError, ClientError, urllib3.exceptions.HTTPError) as error:
                self._has_answered |= isinstance(error, ClientError)
                if not _is_passing(error):
                    raise _explain(error, uri) from error
                failing_since = failing_since or time.monotonic()
                waited = time.monotonic() - failing_since
                if waited >= self._patience():
                    raise PassingFaultError(
                        f"S3 at {self._client.meta.endpoint_url} failed for {waited:.0f} s on "
                        f"{uri}: {error}. Check the server and AWS_ENDPOINT_URL, then run again."
                    ) from error
                if pause > 1:
                    logger.warning("S3 has been failing for %.0f s; waiting. %s", waited, error)
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._has_answered = True
                return result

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


def status_of(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _code_of(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _is_full(error: ClientError) -> bool:
    return status_of(error) == 507 or _code_of(error) in _FULL_CODES


def _is_passing(error: Exception) -> bool:
    if not isinstance(error, ClientError):
        return isinstance(error, _NETWORK_ERRORS)
    status = status_of(error)
    server_fault = status >= 500 and status != 501 and not _is_full(error)
    return server_fault or status in (408, 429) or _code_of(error) in _PASSING_CODES


def _explain(error: Exception, uri: str) -> OnnxmillError:
    credentials = "Set or renew AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    if isinstance(error, boto_errors.ParamValidationError):
        return BadInputError(f"{uri} is not a valid S3 address. Write s3://bucket/prefix.")
    if isinstance(error, boto_errors.NoCredentialsError):
        return AccessError(f"There are no S3 credentials for {uri}. {credentials}.")
    if not isinstance(error, ClientError):
        return OnnxmillError(f"Cannot use {uri}: {error}")
    status, code = status_of(error), _code_of(error)
    if code == "NoSuchBucket":
        return BadInputError(
            f"The bucket of {uri} does not exist. Create it, or check its name and "
            "AWS_ENDPOINT_URL."
        )
    if code == "NoSuchUpload":
        return PassingFaultError(f"The upload to {uri} was aborted on the server. Run again.")
    if status == 404:
        return MissingObjectError(f"There is no object {uri}.")
    if status == 412:
        return ObjectChangedError(f"{uri} was replaced while it was being read. Run again.")
    # The reply to a HEAD has no body, so an expired token shows as a bare 400.
    if status in (401, 403) or code in _CREDENTIAL_CODES or code == "400":
        return AccessError(
            f"S3 refused {error.operation_name} on {uri} ({code}). {credentials}, and check "
            "that the bucket's policy allows it."
        )
    if _is_full(error):
        return OnnxmillError(f"Cannot write {uri}: the S3 server is full. Free some space there.")
    return OnnxmillError(f"S3 refused {uri}: {error}")

"""What an S3 server's refusals mean: which of them pass, and what to tell the user of the rest."""

import urllib3.exceptions
from botocore import exceptions as boto_errors
from botocore.exceptions import BotoCoreError, ClientError

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.store.storage import AccessError, MissingObjectError, ObjectChangedError

# A body that breaks in mid-read raises urllib3's own errors.
REQUEST_ERRORS = (BotoCoreError, ClientError, urllib3.exceptions.HTTPError)

_NETWORK_ERRORS = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
# Servers mostly throttle with 429 or 503, which need no code. These also come with 400, 403 or 409.
_PASSING_CODES = {
    "BadDigest",
    "BandwidthLimitExceeded",
    "ClientDisconnect",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "XAmzContentSHA256Mismatch",
}
# Each is the stem of a family, such as KMS.ThrottlingException, RequestThrottled or SlowDownWrite.
_PASSING_STEMS = ("RequestTimeout", "SlowDown", "Throttl", "TooManyRequests")
# The reply to a HEAD has no body, so an expired token shows as a bare 400.
_EXPIRY_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "400"}
_FULL_CODES = {"QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"}
_MISSING_KEYS = (boto_errors.NoCredentialsError, boto_errors.PartialCredentialsError)


def status_of(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def is_passing(error: Exception) -> bool:
    if not isinstance(error, ClientError):
        return isinstance(error, _NETWORK_ERRORS)
    status, code = status_of(error), _code_of(error)
    server_fault = status >= 500 and status != 501 and not _is_full(error)
    named = code in _PASSING_CODES or any(stem in code for stem in _PASSING_STEMS)
    return server_fault or status in (408, 429) or named


def lacks_valid_keys(error: Exception) -> bool:
    """The keys have expired, or there are none."""
    if isinstance(error, ClientError):
        return _code_of(error) in _EXPIRY_CODES
    return isinstance(error, _MISSING_KEYS)


def is_denial(error: Exception) -> bool:
    """Other keys might have been let in."""
    denied = isinstance(error, ClientError) and status_of(error) in (401, 403)
    return denied or lacks_valid_keys(error)


def explain(error: Exception, uri: str) -> OnnxmillError:
    credentials = "Set or renew AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    if isinstance(error, boto_errors.ParamValidationError):
        return BadInputError(f"{uri} is not a valid S3 address. Write s3://bucket/prefix.")
    if isinstance(error, _MISSING_KEYS):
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
    # Ceph answers 403 when a quota is used up.
    if _is_full(error):
        return OnnxmillError(f"Cannot write {uri}: the S3 server is full. Free some space there.")
    if is_denial(error):
        return AccessError(
            f"S3 refused {error.operation_name} on {uri} ({code}). {credentials}, and check "
            "that the bucket's policy allows it."
        )
    return OnnxmillError(f"S3 refused {uri}: {error}")


def _code_of(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or ""


def _is_full(error: ClientError) -> bool:
    return status_of(error) == 507 or _code_of(error) in _FULL_CODES

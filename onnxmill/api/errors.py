"""Failures that are not the fault of a request's fields, in OpenAI's form."""

import logging
from typing import Any

logger = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = _HEADERS.get(status, {})

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def unexpected(error: Exception) -> ApiError:
    """The cause may name this machine's files, so only the log gets it."""
    logger.error("Unexpected %s: %s", type(error).__name__, error)
    return ApiError(500, "server_error", "The server failed to answer. Its log has the cause.")

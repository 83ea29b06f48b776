"""The error that costs one request, and not the job."""

from collections.abc import Mapping
from typing import Any

from onnxmill.errors import BadInputError

CRASHED = "worker_crashed"
NON_FINITE = "non_finite_logits"


def status_and_type(code: str) -> tuple[int, str]:
    """OpenAI's terms for whether the request is at fault, or we are."""
    return (
        (500, "server_error") if code in (CRASHED, NON_FINITE) else (400, "invalid_request_error")
    )


class RequestError(BadInputError):
    """One request cannot be answered. `code` and `param` are those of an OpenAI error."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        error = {"message": str(self), "type": status_and_type(self.code)[1]}
        return {"error": error | {"param": self.param, "code": self.code}}


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"`{param}` {problem}.", param=param)


def brief(value: object) -> str:
    shown = "a list or an object" if isinstance(value, list | Mapping) else repr(value)
    return shown if len(shown) <= 60 else shown[:57] + "..."

"""The error that costs one request, and not the job."""

from collections.abc import Mapping
from typing import Any

from onnxmill.errors import BadInputError


class RequestError(BadInputError):
    """One request cannot be answered. `code` and `param` are those of an OpenAI error."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        error = {"message": str(self), "type": "invalid_request_error"}
        return {"error": error | {"param": self.param, "code": self.code}}


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"`{param}` {problem}.", param=param)


def brief(value: object) -> str:
    shown = "a list or an object" if isinstance(value, list | Mapping) else repr(value)
    return shown if len(shown) <= 60 else shown[:57] + "..."

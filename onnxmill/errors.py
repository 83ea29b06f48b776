"""Failures that users are meant to read: each message names the cause and the remedy."""

from collections.abc import Mapping
from typing import Any


class OnnxmillError(Exception):
    """The work failed, and trying again unchanged will not help."""

    exit_code = 1


class PassingFaultError(OnnxmillError):
    """The network or a service failed; the same call may succeed later."""


class BadInputError(OnnxmillError):
    """A flag, recipe, file or model that we cannot accept."""

    exit_code = 2


class UnsupportedModelError(BadInputError):
    """A model, or a setting of it, that we would not compute correctly."""


class GateRefusalError(OnnxmillError):
    """The artifact differs too much from PyTorch, so it was not published."""

    exit_code = 3


def refuse_newer(stored: object, newest: int, what: object) -> None:
    """`stored` is a file's parsed JSON. Whatever else is wrong with it is left to its reader."""
    if isinstance(stored, dict) and (version := stored.get("format_version", 0)) > newest:
        raise BadInputError(
            f"{what} has format {version}, and this release reads up to {newest}. Upgrade onnxmill."
        )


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

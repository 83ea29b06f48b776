"""Failures that users are meant to read: each message names the cause and the remedy."""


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

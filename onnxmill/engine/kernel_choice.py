"""Which operators run an artifact: onnxmill's own kernels, or ONNX Runtime's stock ones."""

import logging
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from onnxmill.config.runtime import Kernels
from onnxmill.errors import BadInputError
from onnxmill.graph.read_back import UnknownGraphError
from onnxmill.kernels.library import KernelsUnavailable, load_library

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


def with_our_kernels(asked: Kernels, exporter: str, attempt: Callable[[], Result]) -> Result | None:
    """What `attempt` gives, or None if the stock operators are to run this artifact."""
    if asked == "stock" or (asked == "auto" and exporter != "native"):
        return None
    if exporter != "native":
        raise BadInputError(
            f"onnxmill's kernels cannot run an artifact of the {exporter} exporter. "
            "Set `kernels` to auto, or export the model with the native exporter."
        )
    try:
        load_library()
        return attempt()
    except (KernelsUnavailable, UnknownGraphError) as error:
        if asked == "onnxmill":
            raise type(error)(f"{error} To run without them, set `kernels` to stock.") from None
        _warn_once(str(error))
        return None


@cache
def _warn_once(cause: str) -> None:
    logger.warning("Using ONNX Runtime's stock operators, which are slower. %s", cause)

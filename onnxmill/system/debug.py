"""The `ONNXMILL_DEBUG` switch."""

import os


def debugging() -> bool:
    """Whether the user asked for tracebacks and Prefect's own logs."""
    return os.environ.get("ONNXMILL_DEBUG", "") not in ("", "0")

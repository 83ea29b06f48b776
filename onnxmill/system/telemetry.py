"""Turns off the usage reports that our dependencies send by default."""

import os

_OPT_OUTS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def opt_out() -> None:
    """Set each variable that the user has not set."""
    for name, value in _OPT_OUTS.items():
        os.environ.setdefault(name, value)

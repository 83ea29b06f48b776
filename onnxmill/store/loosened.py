"""Telling whoever tags or runs a version that it passed on less proof than the gate's default."""

import logging

from onnxmill.store.manifest import Manifest

logger = logging.getLogger(__name__)


def loosened_notice(manifest: Manifest | None) -> str | None:
    """None if the gate was not loosened, and for a bare artifact, which has no manifest."""
    if manifest is None or not manifest.validation.loosened:
        return None
    kl = manifest.validation.figures.get("mean_kl")
    measured = f" Its mean KL from PyTorch is {kl:.2g}." if isinstance(kl, int | float) else ""
    how = "; ".join(manifest.validation.loosened)
    return f"{manifest.ref} passed a loosened gate: {how}.{measured}"


def warn_if_loosened(manifest: Manifest | None) -> None:
    if notice := loosened_notice(manifest):
        logger.warning("%s", notice)

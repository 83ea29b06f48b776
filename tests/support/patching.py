"""Both halves of patching in one call."""

from dataclasses import dataclass
from pathlib import Path

from onnxmill.source.patches import PatchRecord, plan_patches, write_patched


@dataclass(frozen=True)
class PatchedCopy(PatchRecord):
    folder: Path


def apply_patches(source, dest, patches=(), trust_remote_code=False):
    record = plan_patches(source, patches, trust_remote_code)
    return PatchedCopy(**vars(record), folder=write_patched(source, dest, record))

"""Distances between PyTorch's logits and an artifact's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxmill.parity.report import Figures
from onnxmill.parity.traces import Logits, Trace, read_logits

# Masked logits are the lowest fp32 or fp16 value; no logit in use comes near this.
_MASKED_BELOW = -1e4


class UnscorableError(Exception):
    """Logits between which a distance would mean nothing."""


@dataclass(frozen=True)
class Score:
    """One prompt's distances, with an entry for each position."""

    name: str
    kind: str
    kl: NDArray[np.float64]
    same_top: NDArray[np.bool_]
    logit_error: NDArray[np.float64]


def score(trace: Trace, expected: Iterable[Logits], masked_ids: Sequence[int] = ()) -> Score:
    """Compare position by position, which keeps each step within the CPU's cache."""
    actual = read_logits(trace.file, len(trace.positions))
    masked = np.array(masked_ids, dtype=np.intp)
    kl, same_top, logit_error = [], [], []
    for theirs, ours in zip(expected, actual, strict=True):
        if len(ours) != len(theirs):
            raise UnscorableError(f"it gave {len(ours)} logits, and PyTorch {len(theirs)}")
        reference = _live_logits(theirs, masked, "PyTorch")
        artifact = _live_logits(ours, masked, "it")
        kl.append(kl_divergence(reference, artifact))
        same_top.append(reference.argmax() == artifact.argmax())
        logit_error.append(np.abs(reference - artifact).max())
    return Score(
        trace.name, trace.kind, np.array(kl), np.array(same_top), np.array(logit_error, np.float64)
    )


def _live_logits(logits: Logits, masked: NDArray[np.intp], source: str) -> Logits:
    """Masked ids count in no metric, so check that they are masked before dropping them."""
    if len(masked):
        if not (logits[masked] < _MASKED_BELOW).all():
            raise UnscorableError(
                f"{source} did not mask the ids that the artifact lists as masked"
            )
        logits = np.delete(logits, masked)
    if not np.isfinite(logits).all():
        raise UnscorableError(f"{source} gave NaN or infinite logits")
    return logits


def kl_divergence(reference: Logits, artifact: Logits) -> float:
    """KL(softmax(reference) ‖ softmax(artifact)), in float64: fp32 artifacts score about 1e-10."""
    p = np.subtract(reference, reference.max(), dtype=np.float64)
    q = np.subtract(artifact, artifact.max(), dtype=np.float64)
    gap = p - q
    p_total, q_total = np.exp(p, out=p).sum(), np.exp(q, out=q).sum()
    gap *= p
    return max(float(gap.sum() / p_total + np.log(q_total / p_total)), 0.0)


def summarize(scores: Sequence[Score]) -> Figures:
    kl = np.concatenate([one.kl for one in scores])
    worst = max(scores, key=lambda one: one.kl.mean())
    return Figures(
        prompts=len(scores),
        positions=len(kl),
        mean_kl=float(kl.mean()),
        p99_kl=float(np.percentile(kl, 99)),
        worst_prompt=worst.name,
        worst_prompt_kl=float(worst.kl.mean()),
        top1_agreement=float(np.concatenate([one.same_top for one in scores]).mean()),
        max_logit_error=float(max(one.logit_error.max() for one in scores)),
    )


def summarize_by_kind(scores: Sequence[Score]) -> dict[str, Figures]:
    kinds = dict.fromkeys(one.kind for one in scores)
    return {kind: summarize([one for one in scores if one.kind == kind]) for kind in kinds}

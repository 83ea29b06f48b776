"""Turns figures into reasons to refuse, and reasons into advice."""

from onnxmill.artifact import ModelSpec
from onnxmill.parity.report import Figures
from onnxmill.parity.settings import WORST_PROMPT_FACTOR, Limits

_FP16_MAX = 65504


def breaches(graph: str, figures: Figures, limits: Limits) -> list[str]:
    worst = f"KL on its worst prompt ({figures.worst_prompt})"
    measured = [
        ("mean KL", figures.mean_kl, "max_kl", limits.max_kl),
        (worst, figures.worst_prompt_kl, "max_prompt_kl", limits.max_prompt_kl),
        (
            "the largest logit error",
            figures.max_logit_error,
            "max_logit_error",
            limits.max_logit_error,
        ),
    ]
    return [
        f"{graph}: {what} is {value:.3g}, above gate.{key} = {limit:g}."
        for what, value, key, limit in measured
        if limit is not None and not value <= limit
    ]


def overflow(peak: float, module: str) -> list[str]:
    if peak <= _FP16_MAX:
        return []
    return [
        f"Activations reach {peak:,.0f} at {module}, and fp16 holds only {_FP16_MAX:,}, "
        "so they would overflow on a GPU. Export this model for the cpu provider."
    ]


def advice(spec: ModelSpec, figures: list[Figures]) -> str:
    """What to do about graphs with these figures, which broke a limit."""
    enough = 1.1 * max(
        max(one.mean_kl, one.worst_prompt_kl / WORST_PROMPT_FACTOR) for one in figures
    )
    looser = (
        "If this loss is acceptable, state a looser limit in the recipe: "
        f"`gate: {{max_kl: {enough:.2g}}}` would pass these figures."
    )
    if spec.precision == "fp32":
        return (
            "At fp32 the graphs should match PyTorch, so this is a fault in the export rather "
            "than rounding. Please report it with this report, and try --exporter optimum."
            if spec.exporter == "native"
            else "At fp32 the graph should match PyTorch, so optimum exported this model wrongly. "
            "Try another release of optimum-onnx."
        )
    if spec.exporter == "optimum" and not spec.batchable:
        return (
            "ORTQuantizer gives each tensor of activations one scale, which outliers ruin. "
            "Remove optimum.quantizer from the recipe to use the default int8, or keep the worst "
            f"products in fp32 by naming them in optimum.exclude_nodes. {looser}"
        )
    return f"Try a higher precision: if fp32 passes, rounding is the cause. {looser}"

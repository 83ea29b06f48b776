"""The pairs of provider and precision that we build."""

from onnxmill.artifact import Precision, Provider
from onnxmill.errors import BadInputError

# The first precision is the provider's default.
TARGETS: dict[Provider, tuple[Precision, ...]] = {
    "cpu": ("int8", "int4", "fp32"),
    "cuda": ("fp16", "int4"),
    "dml": ("fp16", "int4"),
}


def default_precision(provider: Provider) -> Precision:
    return TARGETS[provider][0]


def check_target(precision: Precision, provider: Provider) -> None:
    if precision not in TARGETS.get(provider, ()):
        choices = "; ".join(f"{name} with {', '.join(kinds)}" for name, kinds in TARGETS.items())
        raise BadInputError(f"There is no {precision} build for {provider}. Choose: {choices}.")

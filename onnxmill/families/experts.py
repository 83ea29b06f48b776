"""What mixtures of experts share: their settings, and the two ways in which they are saved."""

from collections.abc import Container
from dataclasses import dataclass, replace

from onnxmill.errors import BadInputError
from onnxmill.families.architecture import Architecture, DenseMlp, Experts
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout, Place, Rows


def read_experts(config: Config, each: DenseMlp, active: str = "num_experts_per_tok") -> Experts:
    # transformers takes either name, and saves some families under the other.
    count = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
    if config.size(active) > config.size(count):
        raise BadInputError(
            f"In config.json, {active} ({config.get(active)}) must not exceed {count} "
            f"({config.get(count)}). Correct it."
        )
    return Experts(config.size(count), config.size(active), each)


def with_experts(plain: Architecture, experts: Experts, dense: Container[int] = ()) -> Architecture:
    numbered = enumerate(plain.layers)
    layers = (one if index in dense else replace(one, mlp=experts) for index, one in numbered)
    return replace(plain, layers=tuple(layers))


@dataclass(frozen=True)
class Stacked:
    """A tensor holds all experts. By default the names are those that transformers 5 uses."""

    router: str = "mlp.gate.weight"
    gate_up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"

    def rows(self, layer: str, place: Place, size: int, hidden: int) -> tuple[Rows, Rows, Rows]:
        both = Rows(layer + self.gate_up, (2 * size, hidden), place=place)
        return (
            replace(both, selection=range(size)),
            replace(both, selection=range(size, 2 * size)),
            Rows(layer + self.down, (hidden, size), place=place),
        )


@dataclass(frozen=True)
class OneByOne:
    """Each expert is a module."""

    router: str = "mlp.gate.weight"
    experts: str = "mlp.experts"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def rows(self, layer: str, place: Place, size: int, hidden: int) -> tuple[Rows, Rows, Rows]:
        gate, up, down = (f"{layer}{self.experts}.{place.expert}.{m}.weight" for m in self.matrices)
        return Rows(gate, (size, hidden)), Rows(up, (size, hidden)), Rows(down, (hidden, size))


def read_layout(
    architecture: Architecture, usual: Stacked | OneByOne, other: Stacked | OneByOne | None = None
) -> Layout:
    """Routers and experts. `bind` takes the other form where a checkpoint lacks the usual one."""
    layout = _in_one_form(architecture, usual)
    for name, pieces in _in_one_form(architecture, other).items() if other else ():
        pairs = zip(layout[name], pieces, strict=True)
        layout[name] = tuple(replace(first, otherwise=second) for first, second in pairs)
    return layout


def _in_one_form(architecture: Architecture, form: Stacked | OneByOne) -> Layout:
    layout: Layout = {}
    hidden = architecture.hidden_size
    for index, layer in enumerate(architecture.layers):
        if not isinstance(layer.mlp, Experts):
            continue
        stored, count, size = f"model.layers.{index}.", layer.mlp.count, layer.mlp.each.size
        layout[f"layers.{index}.router"] = (Rows(stored + form.router, (count, hidden)),)
        experts = [form.rows(stored, Place(n, count), size, hidden) for n in range(count)]
        for role, pieces in zip(("gate", "up", "down"), zip(*experts, strict=True), strict=True):
            layout[f"layers.{index}.experts.{role}"] = pieces
    return layout

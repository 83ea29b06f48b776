"""Spends a budget of bytes where they remove the most loss."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Option(NamedTuple):
    size: int
    loss: float


def allocate(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, int]:
    """The index of each name's option. The smallest ones together must fit the budget.

    From those, it keeps taking the upgrade with the best gain per byte that still fits.
    """
    chosen = {name: choices.index(min(choices)) for name, choices in options.items()}
    spare = budget - sum(min(choices).size for choices in options.values())
    while True:
        upgrades = [
            ((now.loss - better.loss) / max(better.size - now.size, 1), name, index)
            for name, choices in options.items()
            for now in [choices[chosen[name]]]
            for index, better in enumerate(choices)
            if better.loss < now.loss and better.size - now.size <= spare
        ]
        if not upgrades:
            return chosen
        _, name, index = max(upgrades)
        spare -= options[name][index].size - options[name][chosen[name]].size
        chosen[name] = index

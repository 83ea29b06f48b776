"""Tells a router's near-tie from a fault, at fp32.

Where two experts all but tie for a token's last place, rounding decides. Either choice is right,
yet their logits differ by far more than the limits allow. So a row that misses is given to PyTorch
again, with one such tie broken the other way, and must then keep the same limits.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np

from onnxmill.gate import metrics
from onnxmill.gate.metrics import TraceDistances
from onnxmill.gate.passes import Pass, Tie
from onnxmill.gate.traces import read_logits

# Each round reads the whole model again, for this many rows and this many ties in each.
_ROUND_ROWS = 8
_ROUND_TIES = 4
_MOST_TRIED = 12  # for one miss
_MOST_OVERRULED = 6  # in one row


@dataclass
class Suspect:
    """A row's distances from PyTorch, which met `ties` and broke the `overruled` the other way."""

    score: TraceDistances
    ties: Sequence[Tie]
    limit: float  # on the error in a logit
    overruled: tuple[Tie, ...] = ()
    untried: list[Tie] = field(init=False)

    def __post_init__(self) -> None:
        # The likeliest cause is a tie at the very token that misses, and then the closest.
        position, _ = self.first_miss
        earlier = [tie for tie in self.ties if tie.position <= position]
        earlier.sort(key=lambda tie: (tie.position != position, tie.margin))
        self.untried = earlier[:_MOST_TRIED] if len(self.overruled) < _MOST_OVERRULED else []

    @property
    def misses(self) -> bool:
        return bool(self.score.logit_error.max() > self.limit)

    @property
    def first_miss(self) -> tuple[int, float]:
        """Its position and its error; or, if there is none, the row's end."""
        errors = np.append(self.score.logit_error, np.inf)
        index = int(np.argmax(errors > self.limit))
        return self.score.trace.first + index, float(errors[index])

    def improves_on(self, other: "Suspect") -> bool:
        (position, error), (other_position, other_error) = self.first_miss, other.first_miss
        return position > other_position or (
            position == other_position and error < 0.9 * other_error
        )


def settle(
    rows: Iterable[Suspect],
    run: Callable[[list[Pass]], list[list[Tie]]],
    folder: Path,
    masked_ids: Sequence[int],
) -> list[Suspect]:
    """The same rows, each against the nearest PyTorch that was found. `run` runs PyTorch.

    One row that no tie explains is enough to refuse the artifact, so the search ends there.
    """
    rows = list(rows)
    files = (folder / f"tie-{number}.f32" for number in count())
    while missing := [index for index, row in enumerate(rows) if row.misses]:
        if not all(rows[index].untried for index in missing):
            break
        trials = []
        for index in missing[:_ROUND_ROWS]:
            row, trace = rows[index], rows[index].score.trace
            for tie in row.untried[:_ROUND_TIES]:
                overruled = (*row.overruled, tie)
                one = Pass(trace.tokens, list(trace.positions), next(files), overruled=overruled)
                trials.append((index, one))
            del row.untried[:_ROUND_TIES]

        for (index, one), ties in zip(trials, run([one for _, one in trials]), strict=True):
            row, expected = rows[index], read_logits(one.file, len(one.positions))
            score = metrics.score(row.score.trace, expected, masked_ids)
            one.file.unlink()
            if (trial := Suspect(score, ties, row.limit, one.overruled)).improves_on(row):
                rows[index] = trial
    return rows


def notes(rows: Sequence[Suspect]) -> list[str]:
    if not (margins := [tie.margin for row in rows for tie in row.overruled]):
        return []
    return [
        f"In {sum(bool(row.overruled) for row in rows)} of {len(rows)} rows, two experts' router "
        f"logits were within {max(margins):.1g} of each other, and the artifact took the other "
        "expert. Those rows were compared with PyTorch making the same choice."
    ]

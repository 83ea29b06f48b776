"""How a version did on one of its recipe's tasks, as the manifest and the gate's report keep it."""

from onnxmill.system.versioned import Frozen


class TaskScore(Frozen):
    """Scores and limits run from 0 to 1."""

    name: str
    metric: str
    rows: int
    score: float
    interval: tuple[float, float]  # at 95%
    pytorch_score: float | None = None  # It is measured only for `max_drop`.
    min_score: float | None = None
    max_drop: float | None = None

    @property
    def is_too_low(self) -> bool:
        return self.min_score is not None and _exceeds(self.min_score, self.score)

    @property
    def drop(self) -> float:
        return 0.0 if self.pytorch_score is None else self.pytorch_score - self.score

    @property
    def drops_too_far(self) -> bool:
        return self.max_drop is not None and _exceeds(self.drop, self.max_drop)

    @property
    def limits(self) -> str:
        stated = {"min_score": self.min_score, "max_drop": self.max_drop}
        phrases = [f"{key} {limit:g}" for key, limit in stated.items() if limit is not None]
        return ", ".join(phrases) or "no limit"

    def text(self) -> str:
        pytorch = "" if self.pytorch_score is None else f"PyTorch {self.pytorch_score:.3f}; "
        return f"{self.name} scores {self.score:.3f} on {self.rows:,} rows ({pytorch}{self.limits})"


def _exceeds(first: float, second: float) -> bool:
    """In floats, 0.9 less 0.88 is more than 0.02."""
    return round(first - second, 9) > 0

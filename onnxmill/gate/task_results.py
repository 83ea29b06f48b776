"""What the report holds of a task, and the reasons that it gives to refuse."""

from collections.abc import Iterator
from typing import Literal

from onnxmill.store.task_score import TaskScore
from onnxmill.system.versioned import Frozen


class Miss(Frozen):
    """A row that the artifact did not get right."""

    where: str
    expected: str
    answer: str
    pytorch_answer: str | None = None


class TaskResult(TaskScore):
    # Rows with no answer, which score 0, and those whose answer ran into max_tokens.
    errors: int = 0
    first_error: str | None = None
    cut_off: int = 0
    # Rows in which the artifact did worse than PyTorch, and better.
    lost: int = 0
    gained: int = 0
    misses: tuple[Miss, ...] = ()

    @property
    def has_limits(self) -> bool:
        return self.min_score is not None or self.max_drop is not None

    @property
    def verdict(self) -> Literal["passed", "refused", "recorded"]:
        return "refused" if any(self.reasons()) else "passed" if self.has_limits else "recorded"

    def for_manifest(self) -> TaskScore:
        return TaskScore(**self.model_dump(include=set(TaskScore.model_fields)))

    def reasons(self) -> Iterator[str]:
        scored = f"Task {self.name}: the score is {self.score:.4g} on {self.rows:,} rows"
        if self.errors == self.rows:
            yield f"Task {self.name}: no row was answered. {self.first_error}"
            return
        if self.is_too_low:
            yield f"{scored}, under min_score = {self.min_score:g}."
        if self.drops_too_far:
            yield (
                f"{scored}, {self.drop:.4g} under PyTorch's {self.pytorch_score:.4g}, and "
                f"max_drop = {self.max_drop:g} (rows lost: {self.lost:,}; gained: {self.gained:,})."
            )

    def faults(self) -> Iterator[str]:
        """What may have lowered the score, other than wrong answers."""
        if 0 < self.errors < self.rows:
            yield (
                f"Task {self.name}: {self.errors:,} of its rows could not be answered, and scored "
                f"0. The first: {self.first_error}"
            )
        if self.cut_off:
            yield (
                f"Task {self.name}: {self.cut_off:,} of its answers were cut off, and were scored "
                "as they stood. If the answer comes late, raise its max_tokens."
            )

    def doubts(self) -> Iterator[str]:
        if not self.has_limits:
            yield f"Task {self.name} has no min_score or max_drop, so its score is only recorded."
        elif not self.min_score and (self.pytorch_score or 0) <= (self.max_drop or 0):
            yield f"Task {self.name}: even a score of 0 would keep its limits. Set its min_score."

    def advice(self, precision: str) -> Iterator[str]:
        if self.drops_too_far and precision != "fp32":
            yield f"Rounding to {precision} costs answers in {self.name}: try a higher precision."
        if not self.is_too_low or self.errors == self.rows:
            return
        if self.pytorch_score is None:
            yield f"To learn whether PyTorch does better in {self.name}, give that task a max_drop."
        elif self.pytorch_score < (self.min_score or 0):
            yield (
                f"PyTorch's {self.pytorch_score:.4g} in {self.name} is under min_score too, so "
                "change the model or the prompt."
            )

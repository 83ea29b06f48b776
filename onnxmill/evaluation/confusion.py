"""A model's answers by expected label, laid out for the page."""

from dataclasses import dataclass

from onnxmill.evaluation.result import NO_LABEL, Confusion

# A wider matrix cannot be read, and 256 labels would make 65,000 cells for each model.
_MOST_LABELS_DRAWN = 20
_MOST_MIX_UPS = 30


@dataclass(frozen=True)
class Matrix:
    labels: list[str]
    confusion: Confusion

    @property
    def fits(self) -> bool:
        return len(self.labels) <= _MOST_LABELS_DRAWN

    @property
    def answers(self) -> list[str]:
        return [*self.labels, NO_LABEL] if self._answered(NO_LABEL) else self.labels

    @property
    def mix_ups(self) -> list[tuple[str, str, int]]:
        """The most frequent, as (expected, answer, rows)."""
        cells = [(label, *cell) for label, row in self.confusion.items() for cell in row.items()]
        wrong = [cell for cell in cells if cell[0] != cell[1]]
        return sorted(wrong, key=lambda cell: -cell[2])[:_MOST_MIX_UPS]

    def count(self, expected: str, answer: str) -> int:
        return self.confusion.get(expected, {}).get(answer, 0)

    def share(self, expected: str, answer: str) -> float | None:
        """Of the rows that expect that label. On the diagonal, this is the recall."""
        rows = sum(self.confusion.get(expected, {}).values())
        return self.count(expected, answer) / rows if rows else None

    def precision(self, label: str) -> float | None:
        rows = self._answered(label)
        return self.count(label, label) / rows if rows else None

    def _answered(self, answer: str) -> int:
        return sum(row.get(answer, 0) for row in self.confusion.values())

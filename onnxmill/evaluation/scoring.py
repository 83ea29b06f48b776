"""Goes through the rows once, with every model's answer to each. It keeps little but the scores."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from onnxmill.evaluation.answers import Answer
from onnxmill.evaluation.excerpts import Excerpts
from onnxmill.evaluation.metrics import Expected, ExpectedFields, ExpectedLabel
from onnxmill.evaluation.result import NO_LABEL, Comparison, Contestant, ModelScore
from onnxmill.evaluation.statistics import ALPHA, holm, interval, paired_p_value
from onnxmill.evaluation.task import Example

# Objects whose keys are data, such as names, would otherwise add fields without end.
_MOST_FIELDS = 100


@dataclass
class Tally:
    """Of one model."""

    scores: "array[float]" = field(default_factory=lambda: array("d"))
    errors: int = 0
    cut_off: int = 0
    confusion: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    fields: dict[str, Counter[bool]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, answer: Answer, expected: Expected) -> None:
        self.scores.append(answer.score(expected))
        self.errors += answer.error is not None
        self.cut_off += answer.cut_off
        if isinstance(expected, ExpectedLabel):
            self.confusion[expected.label][answer.text or NO_LABEL] += 1
        if isinstance(expected, ExpectedFields):
            for text in [attempt.text for attempt in answer.attempts] or [""]:
                for path, right in expected.fields(text).items():
                    if path and (path in self.fields or len(self.fields) < _MOST_FIELDS):
                        self.fields[path][right] += 1

    def of(self, contestant: Contestant) -> ModelScore:
        return ModelScore(
            **dict(contestant),
            score=fmean(self.scores),
            interval=interval(self.scores),
            errors=self.errors,
            cut_off=self.cut_off,
            confusion=self.confusion or None,
            fields={path: seen[True] / seen.total() for path, seen in self.fields.items()} or None,
        )


@dataclass
class Scores:
    tallies: list[Tally]
    excerpts: Excerpts = field(default_factory=Excerpts)
    left_out: int = 0


def score_rows(examples: Iterable[Example], answers: Sequence[Iterable[Answer]]) -> Scores:
    """`answers` has each model's, one for each example."""
    scores = Scores([Tally() for _ in answers])
    for example, given in zip(examples, zip(*answers, strict=True), strict=True):
        if example.expected is None:
            scores.left_out += 1
            continue
        for tally, answer in zip(scores.tallies, given, strict=True):
            tally.add(answer, example.expected)
        scores.excerpts.add(example, given, [tally.scores[-1] for tally in scores.tallies])
    return scores


def compare(
    scores: Sequence[Sequence[float]], asked: Iterable[tuple[int, int]]
) -> list[Comparison]:
    """`scores` has each model's, and `asked` the pairs of their indexes to compare."""
    means = list(map(fmean, scores))
    pairs = [(a, b) if means[a] >= means[b] else (b, a) for a, b in asked]
    p_values = holm([paired_p_value(scores[first], scores[second]) for first, second in pairs])
    return [
        Comparison(
            first=first,
            second=second,
            difference=means[first] - means[second],
            wins=int(np.greater(scores[first], scores[second]).sum()),
            losses=int(np.less(scores[first], scores[second]).sum()),
            p_value=p_value,
            significant=p_value < ALPHA,
        )
        for (first, second), p_value in zip(pairs, p_values, strict=True)
    ]

"""`evaluation.json`: each model's score, and how the models compare."""

from datetime import datetime
from typing import Literal, TypeAlias

from onnxmill.config.evaluate import Metric
from onnxmill.system.versioned import Frozen, Versioned

EVALUATION = "evaluation.json"
PAGE = "evaluation.html"
# Stands for an error row in a confusion matrix. No label is empty.
NO_LABEL = ""

# How many rows got each answer, by expected label and then by answer. Zeros are left out.
Confusion: TypeAlias = dict[str, dict[str, int]]


class Contestant(Frozen):
    """A model that has answered the rows, and what that cost."""

    model: str  # as the user wrote it; for PyTorch, the source
    title: str  # tells it from the others
    version: str  # for PyTorch, the source's revision
    runtime: Literal["onnxmill", "pytorch"] = "onnxmill"
    precision: str
    size: int | None = None  # in bytes
    mean_kl: float | None = None
    loosened: tuple[str, ...] = ()
    output: str  # the folder of its answers
    # PyTorch is not timed, since it runs here as a reference and not at its best.
    seconds: float | None = None
    rows_per_second: float | None = None
    tokens_per_second: float | None = None


class ModelScore(Contestant):
    score: float
    interval: tuple[float, float]  # 95%
    errors: int
    cut_off: int
    confusion: Confusion | None = None  # with labels
    fields: dict[str, float] | None = None  # with the metric json, the share right of each


class Comparison(Frozen):
    """Two models on the same rows. `first` scored no lower than `second`."""

    first: int  # an index into `models`
    second: int
    difference: float
    wins: int  # rows where `first` scored higher
    losses: int
    p_value: float  # adjusted for the number of comparisons
    significant: bool


class Evaluation(Versioned):
    """How an evaluation came out, as in its `evaluation.json`."""

    # Those given, in their order, and then their sources.
    models: list[ModelScore]
    comparisons: list[Comparison]
    input: str
    expected: str
    metric: Metric
    labels: list[str] | None
    rows: int  # that were scored
    left_out: int  # for having no expected value
    output: str
    finished: datetime

    @property
    def page(self) -> str:
        return f"{self.output}/{PAGE}"

    @property
    def distinct_models(self) -> list[ModelScore]:
        """A version that was given twice is here once."""
        return list({model.output: model for model in self.models}.values())

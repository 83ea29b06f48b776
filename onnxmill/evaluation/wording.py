"""An evaluation in words and figures, for the terminal, the page and Prefect's UI."""

from onnxmill.evaluation.result import Comparison, Evaluation, ModelScore
from onnxmill.system.resources import format_size

_SCORED_BY = {
    "exact": "exact match",
    "number": "the last number",
    "contains": "contained text",
    "json": "JSON fields",
}


def as_text(evaluation: Evaluation) -> str:
    table = [figures(model) for model in evaluation.distinct_models]
    paragraphs = [
        [headline(evaluation)],
        _aligned([list(table[0]), *(list(row.values()) for row in table)]),
        [verdict(evaluation, comparison) for comparison in evaluation.comparisons],
        cautions(evaluation),
        [f"Report: {evaluation.page}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def headline(evaluation: Evaluation) -> str:
    return (
        f"Scored {rows(evaluation.rows)} against the column {evaluation.expected!r}, "
        f"by {_SCORED_BY[evaluation.metric]}."
    )


def figures(model: ModelScore) -> dict[str, str]:
    low, high = model.interval
    return {
        "Model": model.title,
        "Precision": model.precision,
        "Score": f"{model.score:.1%}",
        "95% interval": f"{100 * low:.1f}–{high:.1%}",
        "Rows/s": _rate(model.rows_per_second),
        "Tokens/s": _rate(model.tokens_per_second),
        "Size": "-" if model.size is None else format_size(model.size),
        "KL": "-" if model.mean_kl is None else f"{model.mean_kl:.2g}",
    }


def verdict(evaluation: Evaluation, comparison: Comparison) -> str:
    first, second = (evaluation.models[i].title for i in (comparison.first, comparison.second))
    if not comparison.wins:
        return f"{first} and {second} scored the same on every row."
    gap = f"{first} is {100 * comparison.difference:.1f} points above {second}"
    if not comparison.difference:
        gap = f"{first} is level with {second}"
    chance = "more than chance" if comparison.significant else "could be chance"
    p = "p < 0.001" if comparison.p_value < 0.001 else f"p = {comparison.p_value:.2g}"
    counts = f"better on {rows(comparison.wins)}, worse on {comparison.losses:,}"
    return f"{gap}: {chance} ({counts}; {p})."


def cautions(evaluation: Evaluation) -> list[str]:
    notes = []
    if evaluation.left_out:
        notes.append(f"Left out, with no expected value: {rows(evaluation.left_out)}.")
    for model in evaluation.distinct_models:
        if model.loosened:
            notes.append(f"{model.title} passed a loosened gate: {'; '.join(model.loosened)}.")
        notes += _no_better_than_guessing(model, evaluation.rows)
        if model.errors:
            notes.append(
                f"{model.title}: {rows(model.errors)} ended in an error, which counts as wrong. "
                f"See {model.output}."
            )
        if model.cut_off:
            notes.append(
                f"{model.title}: the answer was cut off by --max-tokens in {rows(model.cut_off)}, "
                "and scored as it stands."
            )
    return notes


def rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _no_better_than_guessing(model: ModelScore, scored: int) -> list[str]:
    counts = {label: sum(row.values()) for label, row in (model.confusion or {}).items()}
    label = max(counts, key=counts.__getitem__, default=None)
    if label is None or model.score > counts[label] / scored:
        return []
    return [
        f"{model.title} is no better than always answering {label!r}, "
        f"which scores {counts[label] / scored:.1%}."
    ]


def _rate(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _aligned(table: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table]

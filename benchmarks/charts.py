"""The benchmarks' pictures. They need matplotlib: `pip install -e '.[benchmarks]'`."""

from collections.abc import Mapping
from pathlib import Path

_COLOURS = {"onnxmill": "#0b6bcb", "genai": "#c2410c", "llama.cpp": "#4d7c0f"}
_OTHER = "#737373"


def kl_against_size(points: Mapping[str, tuple[float, float]], title: str, file: Path) -> None:
    figure, [axes] = _figure(1, 4.6)
    for entry, (megabytes, kl) in points.items():
        colour = _colour(entry)
        axes.scatter(megabytes, kl, color=colour)
        label = entry.replace(":", " ")
        axes.annotate(label, (megabytes, kl), (6, -3), textcoords="offset points", color=colour)
    axes.set(yscale="log", xlabel="MB", ylabel="KL from PyTorch (lower is better)", title=title)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlim(right=1.1 * axes.get_xlim()[1])
    figure.savefig(file, dpi=110)


def tokens_per_second(rates: Mapping[str, Mapping[str, float]], title: str, file: Path) -> None:
    """`rates` is by prompt file, then by entry."""
    figure, panels = _figure(len(rates), 1 + 0.33 * sum(len(one) + 2 for one in rates.values()))
    for axes, (work, by_entry) in zip(panels, rates.items(), strict=True):
        names = [entry.replace(":", " ") for entry in by_entry]
        bars = axes.barh(names, by_entry.values(), color=[*map(_colour, by_entry)])
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set_title(work, loc="left")
        axes.invert_yaxis()
    figure.suptitle(f"{title}: output tokens per second")
    figure.savefig(file, dpi=110)


def _figure(panels: int, height: float):
    from matplotlib.figure import Figure

    figure = Figure((8, height), layout="constrained")
    column = figure.subplots(panels, squeeze=False)[:, 0]
    for axes in column:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, column


def _colour(entry: str) -> str:
    return _COLOURS.get(entry.partition(":")[0], _OTHER)

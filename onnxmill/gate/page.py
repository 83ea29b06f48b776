"""Draws a report as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Iterable
from typing import Protocol

from onnxmill.gate.figures import LayerDeviation, percent, worst_layers
from onnxmill.system.pages import page_environment
from onnxmill.system.resources import format_size

_AXIS_STEPS = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)


class Drawable(Protocol):
    """A `Report`. The template reads its other fields."""

    @property
    def layers(self) -> list[LayerDeviation]: ...


def render_page(report: Drawable) -> str:
    environment = page_environment("onnxmill.gate")
    environment.filters |= {
        "axis_top": _axis_top,
        "figure": _figure,
        "percent": percent,
        "size": _size,
        "token": _token,
    }
    template = environment.get_template("report.html.jinja")
    return template.render(report=report, worst=worst_layers(report.layers))


def _axis_top(values: Iterable[float | None]) -> float:
    """The first round number that no value exceeds."""
    largest = max(filter(None, values), default=1.0)
    unit = 10.0 ** math.floor(math.log10(largest))
    return next((step * unit for step in _AXIS_STEPS if step * unit >= largest), largest)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.{2 if value < 1 else 3}g}"


def _size(count: int) -> str:
    return format_size(count) if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _token(text: str) -> str:
    """A token on its own, where white space would not show."""
    return text.strip() or text.translate(str.maketrans(" \n\t", "␣↵⇥")) or "∅"

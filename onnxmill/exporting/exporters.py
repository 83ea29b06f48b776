"""What the stages ask of an exporter: a module with these four functions."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from onnxmill.config.recipe import Recipe
from onnxmill.progress import Progress

if TYPE_CHECKING:
    from onnxmill.engine.request import Request

Unquantized = TypeVar("Unquantized")


class ExporterSteps(Protocol[Unquantized]):
    def check_support(self, recipe: Recipe, model: Path, has_tokenizer: bool) -> None:
        """Refuse what cannot be built. `model` has no weights, and perhaps only its config."""

    def check_room(self, recipe: Recipe, model: Path, work_dir: Path) -> None:
        """Refuse what this machine cannot hold, as far as the files in `model` tell."""

    def export(self, recipe: Recipe, model: Path, scratch: Path, progress: Progress) -> Unquantized:
        """The model at its own precision, as plain data. It may point to files in `scratch`."""

    def quantize(
        self,
        recipe: Recipe,
        exported: Unquantized,
        calibration: list[Request],
        out: Path,
        checkpoints: Path,
        progress: Progress,
    ) -> None:
        """Write the artifact into `out`. What is left in `checkpoints` outlives an interruption."""


def exporter_for(recipe: Recipe) -> ExporterSteps[Any]:
    """Only that one is imported, so that an early refusal does not wait for the other."""
    match recipe.exporter:
        case "native":
            from onnxmill.exporting.native import steps as native

            return native
        case "optimum":
            from onnxmill.exporting.optimum import steps as optimum

            return optimum

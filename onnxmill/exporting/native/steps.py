"""The native exporter's `ExporterSteps`.

The builder's imports wait until they are needed, so that a typo is refused without them.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from onnxmill.config.recipe import Recipe
from onnxmill.exporting.room import require_room
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.families.weights import weight_shapes
from onnxmill.graph.providers import check_int8_cache, check_provider
from onnxmill.progress import Progress
from onnxmill.system.resources import parse_size

if TYPE_CHECKING:
    from onnxmill.engine.request import Request
    from onnxmill.exporting.native.exporter import Exported

# In tokenizer.json, with its merges. Those of the supported families take 35 to 75.
_MOST_BYTES_PER_TOKEN = 100
_MOST_SETTINGS_BYTES = 50_000
_GATE_BASE_MEMORY = 500_000_000  # for its libraries
_GRAPHS = 3


def check_support(recipe: Recipe, model: Path, has_tokenizer: bool) -> None:
    architecture, layout = describe(Config.read(model))
    check_provider(architecture, recipe.provider)
    if recipe.gate.on_target == "required":
        from onnxmill.gate.target import find_target

        find_target(recipe.provider, recipe.gate)
    if recipe.kv_cache == "int8":
        check_int8_cache(architecture)
    if not recipe.max_size:
        return
    from onnxmill.exporting.native.calibration.budget import least_size, too_small
    from onnxmill.source.tokenizer_files import convert_tokenizer

    shapes, size = weight_shapes(architecture, layout), parse_size(recipe.max_size)
    least = least_size(architecture, shapes, recipe.provider, recipe.fits_cache)
    if has_tokenizer:
        if size < (least := least + convert_tokenizer(model).size):
            raise too_small(size, least)
    elif size < least:
        # The figure that is offered must not be refused in turn, once the tokenizer is counted.
        allowance = _MOST_BYTES_PER_TOKEN * architecture.vocab_size + _MOST_SETTINGS_BYTES
        raise too_small(size, least + allowance, ", or a little less with a small tokenizer")


def check_room(recipe: Recipe, model: Path, work_dir: Path) -> None:
    """For the artifact, its run through the gate and any calibration. `config.json` alone tells."""
    from onnxmill.exporting.native.schemes import artifact_bytes, largest_matrix
    from onnxmill.gate.cases import logit_bytes, text_tokens

    architecture, layout = describe(Config.read(model))
    shapes = weight_shapes(architecture, layout)
    stored = artifact_bytes(architecture, shapes, recipe.precision)
    positions = recipe.gate.positions + text_tokens(recipe.gate)
    require_room(
        f"Validating this model at {recipe.precision}",
        work_dir,
        disk=stored + logit_bytes(positions, _GRAPHS, architecture.vocab_size),
        # The gate holds the artifact, and its largest matrix as float32.
        memory=stored + 4 * largest_matrix(architecture, shapes) + _GATE_BASE_MEMORY,
        remedy="a smaller --precision",
    )
    if recipe.fits_weights:
        from onnxmill.exporting.native.calibration.needs import check_calibration_room

        has_budget = bool(recipe.max_size)
        check_calibration_room(architecture, shapes, recipe.calibration, has_budget, work_dir)


def export(recipe: Recipe, model: Path, scratch: Path, progress: Progress) -> Exported:
    from onnxmill.exporting.native import exporter

    return exporter.export(model)


def quantize(
    recipe: Recipe,
    exported: Exported,
    calibration: list[Request],
    out: Path,
    checkpoints: Path,
    progress: Progress,
) -> None:
    from onnxmill.exporting.native import exporter
    from onnxmill.exporting.native.calibration.cache import CacheFitter
    from onnxmill.exporting.native.calibration.int4 import Int4Build
    from onnxmill.exporting.native.calibration.int8 import fit_int8

    fit_cache = CacheFitter(calibration, recipe.kv_cache == "int8") if recipe.fits_cache else None
    if recipe.precision != "int4":
        encoding = None
        if recipe.precision == "int8":
            exported, encoding = fit_int8(exported, calibration, out, progress)
        exporter.write_artifact(
            exported, out, recipe.precision, recipe.provider, progress, encoding, fit_cache
        )
        return
    size = parse_size(recipe.max_size) if recipe.max_size else None
    int4 = Int4Build(
        exported, recipe.provider, recipe.method, recipe.calibration, calibration, size, fit_cache
    )
    int4.check()
    int4.write(out, checkpoints, progress)

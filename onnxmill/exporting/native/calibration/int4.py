"""Builds an int4 artifact: calibration text, then the size budget, then the layers."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from onnxmill.artifact import ModelSpec, Provider
from onnxmill.config.calibration import CalibrationSettings, Method
from onnxmill.engine.request import Request
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.calibration.budget import Budget, overhead_bytes
from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.fitting import calibrate_layers, fit_head
from onnxmill.exporting.native.calibration.needs import text_shape
from onnxmill.exporting.native.calibration.sensitivity import measure_losses
from onnxmill.exporting.native.calibration.text import check_token_ids, write_text
from onnxmill.exporting.native.calibration.workbench import open_workbench
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.schemes import block_scheme, choose_scheme, finer_schemes, head_name
from onnxmill.exporting.native.weights_file import StackRounding
from onnxmill.graph.steps import layer_steps
from onnxmill.progress import Progress, silent
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.source.tokenizer_files import convert_tokenizer
from onnxmill.system.isolation import run_isolated


@dataclass(frozen=True)
class Int4Build:
    exported: Exported
    provider: Provider
    method: Method
    settings: CalibrationSettings
    prompts: list[Request]
    max_size: int | None = None
    fit_cache: native.CacheFit | None = None

    def check(self) -> None:
        """Stop before the work if the size cannot be met, or the prompts cannot be used."""
        if self._budget or self.method == "gptq":
            check_token_ids(self.prompts, self.exported.architecture.vocab_size)

    def write(self, out: Path, checkpoints: Path, progress: Progress = silent) -> ModelSpec:
        """Work that an earlier call left in the folder `checkpoints` is not done again."""
        exported, saved = self.exported, Checkpoints(checkpoints)
        schemes, budget = layer_schemes(self.exported), self._budget
        # A GPU's kernels are tuned for the usual scheme.
        if not budget and self.method == "gptq" and self.provider == "cpu":
            schemes |= finer_schemes(exported.architecture, exported.shapes)
        if budget or self.method == "gptq":
            rows = self._text(saved, out, progress)
            with open_workbench(exported, out) as bench:
                if budget:
                    arguments = (exported, bench, rows, schemes, self.method, saved, progress)
                    schemes = budget.spend(measure_losses(*arguments))
                if self.method == "gptq":
                    calibrate_layers(exported, bench, rows, schemes, saved, progress)

        def encoding(name: str) -> StackRounding:
            # Without a budget, the layers' error is so much larger that this would not pay.
            if budget and self.method == "gptq" and name == head_name(exported.architecture):
                return fit_head(exported, saved)
            if name not in schemes:
                return choose_scheme(name, exported.weights[name].shape[1], "int4")
            return saved.rounding(name) if self.method == "gptq" else schemes[name]

        return native.write_artifact(
            exported, out, "int4", self.provider, progress, encoding, self.fit_cache
        )

    def _text(self, saved: Checkpoints, scratch: Path, progress: Progress) -> NDArray[np.int64]:
        def write() -> list[int]:
            count, seed = math.prod(self._text_shape), self.settings.seed
            with TemporaryDirectory(dir=scratch) as folder:
                int8 = Path(folder)
                native.write_artifact(self.exported, int8, "int8", progress=progress)
                # In a child, which gives all of the model's memory back.
                arguments, stray = (int8, self.prompts, count, seed), not self.settings.prompts
                return run_isolated(write_text, *arguments, progress=progress, stray=stray)

        scratch.mkdir(parents=True, exist_ok=True)
        return np.array(saved.remembered("text", write), np.int64).reshape(self._text_shape)

    @cached_property
    def _budget(self) -> Budget | None:
        if self.max_size is None:
            return None
        exported, int8_cache = self.exported, self.fit_cache is not None
        overhead = overhead_bytes(exported.architecture, exported.shapes, self.provider, int8_cache)
        overhead += convert_tokenizer(exported.folder).size
        return Budget(exported, layer_schemes(exported), self.max_size, overhead)

    @property
    def _text_shape(self) -> tuple[int, int]:
        return text_shape(self.exported.architecture, self.exported.shapes, self.settings)


def layer_schemes(exported: Exported) -> dict[str, BlockScheme]:
    """What each matrix of the layers gets, unless it is singled out."""
    names = (name for step in layer_steps(exported.architecture) for name in step.matrices)
    return {name: block_scheme(name, exported.weights[name].shape[1]) for name in names}

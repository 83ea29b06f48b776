"""Runs a causal LM of any layout, with all of its weights in memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from onnxmill.errors import BadInputError
from onnxmill.parity.reference.weights import WeightFiles
from onnxmill.progress import Progress, silent
from onnxmill.source.remote_weights import check_weights


class WholeModel:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.module, loading = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
        if missing := loading["missing_keys"]:
            raise BadInputError(
                f"The checkpoint lacks tensor {min(missing)} ({len(missing)} in all), which "
                "transformers would fill at random. Export a checkpoint that has every weight."
            )
        if trust_remote_code:
            check_weights(self.module, WeightFiles(folder))

    def logits(
        self, rows: list[list[int]], positions: list[list[int]], progress: Progress = silent
    ) -> Iterator[NDArray[np.float32]]:
        """For each row in turn, its logits at the given positions."""
        for done, (row, at) in enumerate(zip(rows, positions, strict=True), 1):
            with torch.no_grad():
                logits = self.module(input_ids=torch.tensor([row]), use_cache=False).logits
            progress("Running PyTorch", done, len(rows))
            yield logits[0, at].numpy()

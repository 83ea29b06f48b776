"""Runs a causal LM of any layout, with all of its weights in memory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM

from onnxmill.errors import BadInputError
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.progress import Progress, silent
from onnxmill.source.remote_code import check_weights

_HEAD = "lm_head.weight"
# Masks and tables that older releases of transformers saved, and that the config determines.
_SAVED_BUFFER = re.compile(r".*\.(rotary_emb\.\w+|masked_bias|(attn|attention)\.bias)")


class WholeModel:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        files = WeightFiles(folder)
        self.module, loading = _load(folder, files, trust_remote_code)
        if missing := loading["missing_keys"]:
            raise BadInputError(
                f"The checkpoint lacks tensor {min(missing)} ({len(missing)} in all), which "
                "transformers would fill at random. Export a checkpoint that has every weight, "
                "with any adapter merged."
            )
        # transformers drops what it does not know. A model's maker may count on that, but
        # what a trainer has added was part of the trained model.
        spare = set(loading["unexpected_keys"]) - files.value_heads
        added = {name for name in spare if files.wrapped or "lora_" in name}
        if unused := {name for name in added if not _SAVED_BUFFER.fullmatch(name)}:
            raise BadInputError(
                f"The checkpoint has an unused tensor {min(unused)} ({len(unused)} in all). "
                "Merge any adapter into the model, or correct config.json."
            )
        if trust_remote_code:
            check_weights(self.module, files)

    def logits(
        self, rows: list[list[int]], positions: list[list[int]], progress: Progress = silent
    ) -> Iterator[NDArray[np.float32]]:
        """For each row in turn, its logits at the given positions."""
        for done, (row, at) in enumerate(zip(rows, positions, strict=True), 1):
            with torch.no_grad():
                logits = self.module(input_ids=torch.tensor([row]), use_cache=False).logits
            progress("Running PyTorch", done, len(rows))
            yield logits[0, at].numpy()


def float_config(folder: Path, trust_remote_code: bool) -> Any:
    """With no word of quantization, since `WeightFiles` gives floats."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    for part in (config, getattr(config, "text_config", None) or config):
        vars(part).pop("quantization_config", None)
    return config


def _load(folder: Path, files: WeightFiles, trust_remote_code: bool) -> Any:
    """The model, and transformers' account of the names that it missed or did not expect."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    config = float_config(folder, trust_remote_code)
    tied_head = getattr(config, "tie_word_embeddings", False) and _HEAD in files.names
    as_stored = not (files.wrapped or files.derived)
    if tied_head or not as_stored:
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", trust_remote_code=trust_remote_code
            )
        paths = {part: path for path, part in outline.named_modules()}
        table = f"{paths[outline.get_input_embeddings()]}.weight"
        # A bare decoder's names lack the causal LM's prefix.
        head_alone = tied_head and not any(table.endswith(name) for name in files.names)
        if head_alone or not as_stored:
            tensors = files.read_all()
            tensors |= {table: tensors[_HEAD]} if head_alone else {}
            return type(outline).from_pretrained(None, config=config, state_dict=tensors, **options)
    return AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=trust_remote_code, **options
    )

"""Finds a model's parameters in its files, which may name them otherwise or keep experts apart.

The renaming and stacking are transformers' own, taken from the tables that `from_pretrained` uses.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.gate.reference.weights import WeightFiles

# Before transformers 5, a parameter has the same name and shape in memory as in the files.
CONVERTS_WEIGHTS = find_spec("transformers.conversion_mapping") is not None

# What a multimodal checkpoint puts before the names of the text model's decoder, or of its head.
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)*")
_HEAD = "lm_head."


class StoredParameters:
    """Tensors by their names in `module`. None may be missing from the files, or left over."""

    def __init__(self, module: Any, files: WeightFiles) -> None:
        self._files = files
        self._shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
        self._whole: dict[str, str] = {}
        # For a stack of experts: its converter, and the tensors that match each of its patterns.
        self._converters: dict[str, Any] = {}
        self._apart: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)

        unused = self._locate(module)
        paths = {part: f"{path}.weight" for path, part in module.named_modules()}
        head, table = paths[module.get_output_embeddings()], paths[module.get_input_embeddings()]
        if getattr(module.config, "tie_word_embeddings", False):
            for absent, other in ((head, table), (table, head)):
                if other in self._whole:
                    self._whole.setdefault(absent, self._whole[other])

        missing = {name for name, _ in module.named_parameters(remove_duplicate=False)} - self.names
        for problem, names in (("lacks", missing), ("has an unused", unused)):
            if names:
                raise BadInputError(
                    f"The checkpoint {problem} tensor {min(names)} for {type(module).__name__} "
                    f"({len(names)} in all). Use the config that the weights were saved with."
                )

    @property
    def names(self) -> set[str]:
        return {*self._whole, *self._apart}

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        """Some of the first axis: rows of a matrix, or experts of a stack."""
        whole = name in self._whole
        tensor = self._files.read(self._whole[name], rows) if whole else self._stack(name, rows)
        length, *rest = self._shapes[name]
        if list(tensor.shape) != [len(range(length)[rows]), *rest]:
            found = f"shape {list(tensor.shape)}" if rows == slice(None) else "another shape"
            raise BadInputError(
                f"{self._whole.get(name, name)} has {found}, and config.json implies "
                f"{[length, *rest]}. Use the config that the weights were saved with."
            )
        return tensor

    def fill_buffers(self, module: Any) -> None:
        """Those that the files hold. The others are as the config made them."""
        stored = self.names
        for name, buffer in module.named_buffers():
            if name in stored:
                buffer.copy_(self.read(name))

    def _locate(self, module: Any) -> set[str]:
        """Note where each tensor of the files belongs, and return those that belong nowhere."""
        renamings, converters = _conversions(module)
        ignorable = _ignorable(module)
        unused = set()
        for stored, plain in _text_names(self._files.names - self._files.value_heads).items():
            name, converter, pattern = _convert_name(plain, renamings, converters)
            # A bare decoder is saved without the causal LM's prefix.
            if name not in self._shapes and f"{module.base_model_prefix}.{name}" in self._shapes:
                name = f"{module.base_model_prefix}.{name}"
            if name not in self._shapes or name in self._whole or ".rotary_emb." in name:
                if not ignorable.search(name):
                    unused.add(stored)
            elif converter is None:
                self._whole[name] = stored
            else:
                self._converters[name] = converter
                self._apart[name].setdefault(pattern, []).append(stored)
        for name in self._apart:
            self._check_stack(name)
        return unused

    def _check_stack(self, name: str) -> None:
        converter, experts = self._converters[name], self._shapes[name][0]
        first, *others = converter.operations
        merges = type(first).__name__ == "MergeModulelist" and first.dim == 0
        if not merges or any(getattr(operation, "dim", 0) < 1 for operation in others):
            raise UnsupportedModelError(
                f"This release of transformers makes {name} in a way that the gate cannot follow "
                "one expert at a time. Install the release that constraints.txt names."
            )
        for pattern in converter.source_patterns:
            if (found := len(self._apart[name].get(pattern, []))) != experts:
                raise BadInputError(
                    f"The checkpoint has {found} tensors like {pattern} for {name}, and "
                    f"config.json implies {experts}. Use the config that they were saved with."
                )

    def _stack(self, name: str, experts: slice) -> torch.Tensor:
        converter = self._converters[name]
        tensors = {
            pattern: [self._files.read(one) for one in stored[experts]]
            for pattern, stored in self._apart[name].items()
        }
        for operation in converter.operations:
            tensors = operation.convert(
                tensors,
                source_patterns=converter.source_patterns,
                target_patterns=converter.target_patterns,
            )
        [stack] = tensors.values()
        return stack


def _text_names(stored: Iterable[str]) -> dict[str, str]:
    """The text model's tensors, numbers in order, with the names that it alone would give them."""
    ordered = sorted(stored, key=lambda name: [part.zfill(9) for part in name.split(".")])
    if not any(map(_TEXT_MODEL.match, ordered)):
        return {name: name for name in ordered}
    inner = {
        name: _TEXT_MODEL.sub("", name, count=1)
        for name in ordered
        if _TEXT_MODEL.match(name) or name.startswith(_HEAD)
    }
    return {
        name: rest if rest.startswith(_HEAD) else f"model.{rest}" for name, rest in inner.items()
    }


def _conversions(module: Any) -> tuple[list[Any], list[Any]]:
    """The transforms that only rename, and those that also compute."""
    if not CONVERTS_WEIGHTS:
        return [], []
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(module, add_legacy=False)
    converters = [one for one in transforms if hasattr(one, "operations")]
    return [one for one in transforms if one not in converters], converters


def _convert_name(name: str, renamings: list[Any], converters: list[Any]) -> tuple[str, Any, str]:
    """As in transformers: every renaming applies, and then the first converter that matches."""
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    for converter in converters:
        converted, pattern = converter.rename_source_key(name)
        if pattern is not None:
            return converted, converter, pattern
    return name, None, ""


def _ignorable(module: Any) -> re.Pattern[str]:
    """What the config determines, and what the model's class says that it has no use for."""
    patterns = [r"\.rotary_emb\.", *(f"^{re.escape(name)}$" for name, _ in module.named_buffers())]
    for part in (module, module.base_model):
        patterns += part._keys_to_ignore_on_load_unexpected or []
    return re.compile("|".join(patterns))

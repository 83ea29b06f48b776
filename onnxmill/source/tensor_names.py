"""What trainers do to a checkpoint's names, and the heads that they add."""

import logging
from collections.abc import Iterable, Mapping
from typing import TypeVar

from onnxmill.errors import BadInputError

Tensor = TypeVar("Tensor")

logger = logging.getLogger(__name__)

# A wrapper holds its module under one of these, around the model or around any part of it.
_WRAPPERS = {
    "module",  # DistributedDataParallel, DeepSpeed
    "_orig_mod",  # torch.compile
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",  # Lightning
}
# TRL's and PEFT's, outermost first. PEFT's `base_layer` stays: it marks an unmerged adapter.
_PREFIXES = ("pretrained_model.", "base_model.model.")
# These read the last hidden state, and nothing of theirs reaches the logits.
_VALUE_HEADS = ("v_head.", "value_head.", "score.")


def plain_name(stored: str) -> str:
    name = ".".join(part for part in stored.split(".") if part not in _WRAPPERS)
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    return name


def by_plain_name(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored_as: dict[str, str] = {}
    for stored in tensors:
        if (first := stored_as.setdefault(plain_name(stored), stored)) != stored:
            raise BadInputError(
                f"The checkpoint has both {first} and {stored}, which name the same tensor. "
                "Save one model alone, into an empty folder."
            )
    return {name: tensors[stored] for name, stored in stored_as.items()}


def is_value_head(name: str) -> bool:
    return name.startswith(_VALUE_HEADS)


def warn_of_value_heads(names: Iterable[str]) -> None:
    if heads := sorted(filter(is_value_head, names)):
        logger.warning("Left out a value head, which no answer depends on: %s.", ", ".join(heads))

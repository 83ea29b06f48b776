"""Finds the text model in a checkpoint that may hold more."""

import logging
import re
from collections.abc import Collection

logger = logging.getLogger(__name__)

HEAD_TENSOR = "lm_head.weight"

# The Hub has `language_model.model.` and `model.language_model.`; saving again may mix them.
_TEXT_MODEL = re.compile(r"((model\.)?language_model\.(model\.|language_model\.)*)layers\.")
_HEADS = (HEAD_TENSOR, f"language_model.{HEAD_TENSOR}", f"model.language_model.{HEAD_TENSOR}")
_DRAFTER = "mtp"  # predicts further tokens, for speculation
_TOWERS = {
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "multi_modal_projector",
    "vision_embedder",
    "vision_tower",
    "visual",
}


class StoredNames:
    """Maps a tensor's name in a plain causal LM to its name in this checkpoint."""

    def __init__(self, names: Collection[str]) -> None:
        nested = next(filter(None, map(_TEXT_MODEL.match, names)), None)
        self._names = names
        self._body = nested[1] if nested else "model."
        self._head = next((name for name in _HEADS if name in names), HEAD_TENSOR)
        parts = {name: name.removeprefix("model.").partition(".")[0] for name in names}
        self._others = {*parts.values()} & {_DRAFTER, *(_TOWERS if nested else ())}
        self.of_text_model = [name for name, part in parts.items() if part not in self._others]

    def __getitem__(self, name: str) -> str:
        return self._head if name == HEAD_TENSOR else self._body + name.removeprefix("model.")

    def __contains__(self, name: str) -> bool:
        return self[name] in self._names

    def warn_of_other_parts(self) -> None:
        if others := ", ".join(sorted(self._others)):
            logger.warning("Exporting the text model alone. Left out: %s.", others)

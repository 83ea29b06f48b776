"""Lets transformers 4, which the optimum extra needs, read files as transformers 5 does."""

import json
from importlib import metadata
from pathlib import Path
from typing import Any

from onnxmill.config.patches import Edit, Patch
from onnxmill.errors import UnsupportedModelError
from onnxmill.source.tokenizer_settings import read_json

_CONFIG = "config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"


def older_keys_patch(folder: Path) -> Patch:
    """It has no edits under transformers 5, or for files that both versions read alike."""
    edits = []
    if metadata.version("transformers").startswith("4."):
        config, settings = read_json(folder / _CONFIG), read_json(folder / _TOKENIZER_CONFIG)
        # Version 4 would ignore the new key and use its default base, in the export through
        # optimum and in the reference alike, so that the gate could not notice.
        if config.get("rope_parameters") and "rope_theta" not in config:
            older = json.dumps(_older_rope_keys(config["rope_parameters"]))[1:-1]
            key = '"rope_parameters"'
            edits.append(Edit(file=_CONFIG, text=key, new=f"{older}, {key}"))
        # Gemma's released configs say "gelu" and mean its tanh form, which only version 5 knows.
        if config.get("model_type") == "gemma" and config.get("hidden_act") == "gelu":
            edits.append(Edit(file=_CONFIG, text='"gelu"', new='"gelu_pytorch_tanh"'))
        if settings.get("tokenizer_class") == "TokenizersBackend":
            edits.append(_rename("TokenizersBackend", "PreTrainedTokenizerFast"))
        if isinstance(settings.get("extra_special_tokens"), list):
            edits.append(_rename("extra_special_tokens", "additional_special_tokens"))
    return Patch(name="transformers-4-keys", edits=tuple(edits))


def _rename(old: str, new: str) -> Edit:
    return Edit(file=_TOKENIZER_CONFIG, text=f'"{old}"', new=f'"{new}"')


def _older_rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    if "rope_theta" not in parameters:
        raise UnsupportedModelError(
            "config.json has `rope_parameters` in a form that transformers 4 cannot read. "
            "Use the config.json of the base model, as transformers 4 saved it."
        )
    moved = ("rope_theta", "partial_rotary_factor")
    keys = {key: parameters[key] for key in moved if key in parameters}
    scaling = {key: value for key, value in parameters.items() if key not in moved}
    if "long_factor" in scaling:
        # Phi-3's config insists on exactly these three, and has the original length beside them.
        factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
        if scaling.keys() <= {*factors, "type", "rope_type", "original_max_position_embeddings"}:
            scaling = {"type": "longrope", **factors}
    return keys | {"rope_scaling": None if scaling.get("rope_type") == "default" else scaling}

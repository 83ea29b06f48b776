"""Which of a model's files an export needs. It decides from names alone, and fetches nothing."""

import json
from collections.abc import Collection
from fnmatch import fnmatchcase

from onnxmill.errors import BadInputError, UnsupportedModelError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

_TEXT_FILES = (
    *VOCABULARIES,
    *TOKENIZER_SETTINGS,
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_METADATA = (CONFIG, *_TEXT_FILES, "*.py")
# An adapter's own config.json or code is never taken.
_ADAPTER_METADATA = (ADAPTER_CONFIG, *_TEXT_FILES)
# In transformers' order of preference. A name that ends in .json is an index of shards.
_WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SHARDS = ("model-*.safetensors", "pytorch_model-*.bin")


def is_adapter(names: Collection[str]) -> bool:
    """A trainer may leave an adapter's files beside the model that it merged them into."""
    return ADAPTER_CONFIG in names and not _has_whole_weights(names)


def metadata_files(names: Collection[str], origin: str) -> list[str]:
    """The config, the tokenizer and any remote code."""
    if is_adapter(names):
        return _top_level(names, _ADAPTER_METADATA)
    if not _has_whole_weights(names) and any(name.endswith(".gguf") for name in names):
        raise UnsupportedModelError(
            f"{origin} holds GGUF files, which are already converted. Export the original model."
        )
    if CONFIG not in names:
        raise BadInputError(
            f"{origin} has no {CONFIG}. Name the folder that `save_pretrained` wrote."
        )
    return _top_level(names, _METADATA)


def weight_entry(names: Collection[str], origin: str) -> str:
    """The one weights file, or the index of the shards."""
    entries = ADAPTER_WEIGHTS if is_adapter(names) else _WEIGHT_ENTRIES
    for entry in entries:
        if entry in names:
            return entry
    if any(_matches(name, _WEIGHT_SHARDS) for name in names):
        raise BadInputError(
            f"{origin} has shards but not their index, such as model.safetensors.index.json. "
            "If it is still being uploaded, run again once that has finished."
        )
    raise BadInputError(
        f"{origin} has no weights: none of {', '.join(entries)}. "
        "Save the model with `save_pretrained`."
    )


def is_index(entry: str) -> bool:
    return entry.endswith(".json")


def shards_in(index: bytes, names: Collection[str], origin: str) -> list[str]:
    """The files that an index names. Each must be one of `names`, so none lies elsewhere."""
    try:
        shards = sorted(set(json.loads(index)["weight_map"].values()))
    except (ValueError, TypeError, KeyError, AttributeError):
        shards = []
    if not shards:
        raise BadInputError(f"The index of shards in {origin} is damaged. Save the model again.")
    if absent := [str(shard) for shard in shards if shard not in names or "/" in shard]:
        raise BadInputError(
            f"{origin} lacks {', '.join(absent)}, which its index names. "
            "If it is still being uploaded, run again once that has finished."
        )
    return shards


def _has_whole_weights(names: Collection[str]) -> bool:
    return any(entry in names for entry in _WEIGHT_ENTRIES)


def _top_level(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if "/" not in name and _matches(name, patterns))


def _matches(name: str, patterns: Collection[str]) -> bool:
    # Hidden files include the `._name` twins that macOS leaves on other file systems.
    return not name.startswith(".") and any(fnmatchcase(name, pattern) for pattern in patterns)

"""What an adapter does to each of its base's tensors. Names and shapes tell; nothing is read."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.source.adapters.config import MERGE_IT, AdapterConfig
from onnxmill.source.files import ADAPTER_CONFIG
from onnxmill.source.tensor_files import FLOAT_TYPES, TensorInFile
from onnxmill.source.tensor_names import by_plain_name, is_value_head

TABLE, HEAD = "embed_tokens.weight", "lm_head.weight"
WRONG_BASE = "Set `base` to the model that it was trained on."

_HOLDERS = re.compile(r"^((model|language_model)\.)+")
# Routers, as the files spell them -> as transformers 5 does in memory
_RENAMED = {".block_sparse_moe.gate.": ".mlp.gate.", ".router.layer.": ".router."}
# No text passes through these.
_OTHER_TOWERS = re.compile(
    r"(vision_\w+|visual|audio_tower|embed_vision|embed_audio|multi_modal_projector|mtp)\."
)
_UPDATE = re.compile(
    r"(?P<module>.+?)\.(?:token_adapter\.)?"
    r"(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.default)?(\.weight)?"
)
_FROZEN_COPY = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_SAVE_AGAIN = "Save the adapter again with PEFT's `save_pretrained`."


@dataclass(frozen=True)
class Lora:
    a: TensorInFile  # [rank, inputs]
    b: TensorInFile  # [outputs, rank]
    scale: float
    lengths: TensorInFile | None  # DoRA's, one for each output
    embedding: bool  # The weight is [inputs, outputs].

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.embedding else (outputs, inputs)


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...]
    rows: TensorInFile


class ExpertFactors(NamedTuple):
    module: str
    a: TensorInFile
    b: TensorInFile


@dataclass(frozen=True)
class Change:
    """To one tensor, or to a layer's experts. Each field acts on the result of those before it."""

    # The base's tensor as the trainer had it, perhaps resized. A tied head shares it.
    frozen: TensorInFile | None = None
    # A copy that was trained whole.
    trained: TensorInFile | None = None
    tokens: Tokens | None = None
    lora: Lora | None = None
    experts: tuple[ExpertFactors, ...] = ()


def text_name(name: str) -> str:
    """The same for a tensor in the files and in memory, in a text model and a multimodal one."""
    for stored, loaded in _RENAMED.items():
        name = name.replace(stored, loaded)
    return _HOLDERS.sub("", name)


def find_changes(config: AdapterConfig, stored: Mapping[str, TensorInFile]) -> dict[str, Change]:
    """By `text_name`."""
    changes = defaultdict[str, Change](Change)
    updates = defaultdict[str, dict[str, TensorInFile]](dict)
    for key, tensor in by_plain_name(stored).items():
        if is_value_head(key) or _OTHER_TOWERS.match(text_name(key)):
            continue
        _check_tensor(key, tensor)
        if update := _UPDATE.fullmatch(key):
            updates[update["module"]][update["part"]] = tensor
        elif "lora_" in key or "trainable_tokens" in key:
            raise UnsupportedModelError(f"The adapter's {key} is not covered. {MERGE_IT}")
        else:
            name = text_name(_FROZEN_COPY.sub("", _TRAINED_COPY.sub("", key)))
            if _is_frozen(config, key):
                changes[name] = replace(changes[name], frozen=tensor)
            else:
                changes[name] = replace(changes[name], trained=tensor)

    for module, parts in updates.items():
        # A second parameter of one module wraps the first.
        if (experts := module.removesuffix(".base_layer")).endswith(".experts"):
            name, factors = text_name(experts), _factors(config, module, parts)
            updated = (*changes[name].experts, ExpertFactors(experts, *factors))
            changes[name] = Change(experts=updated)
            continue
        name = text_name(f"{module}.weight")
        if rows := parts.pop("trainable_tokens_delta", None):
            changes[name] = replace(changes[name], tokens=_tokens(config, module, rows))
        if parts:
            changes[name] = replace(changes[name], lora=_lora(config, module, parts))
    if not changes:
        raise BadInputError(f"The adapter has no tensors for the text model. {_SAVE_AGAIN}")
    return dict(changes)


def unties(config: AdapterConfig, changes: Mapping[str, Change]) -> bool:
    """Whether a head that was tied may now differ from the embedding."""
    table, head = (changes.get(name, Change()) for name in (TABLE, HEAD))
    copied = (table.trained or head.trained) and not config.ensure_weight_tying
    own_tokens = head.tokens and head.tokens.ids != (table.tokens and table.tokens.ids)
    return bool(copied or own_tokens or table.lora or head.lora)


def saved_vocab_size(changes: Mapping[str, Change]) -> int | None:
    tables = (changes.get(name, Change()) for name in (TABLE, HEAD))
    return next((saved.shape[0] for t in tables if (saved := t.trained or t.frozen)), None)


def _is_frozen(config: AdapterConfig, key: str) -> bool:
    # PEFT saves resized tables under their plain names, as it does trained ones.
    resized = text_name(key) in (TABLE, HEAD) and not config.saves(key.removesuffix(".weight"))
    return resized or bool(_FROZEN_COPY.search(key))


def _check_tensor(key: str, tensor: TensorInFile) -> None:
    if tensor.element_type not in FLOAT_TYPES:
        raise UnsupportedModelError(
            f"The adapter's {key} is stored as {tensor.element_type}. Save it as bf16 or fp32."
        )
    if 0 in tensor.shape:
        raise BadInputError(
            f"The adapter's {key} is empty, as when ZeRO-3 or FSDP saves without gathering the "
            f"weights. {_SAVE_AGAIN}"
        )


def _tokens(config: AdapterConfig, module: str, rows: TensorInFile) -> Tokens:
    ids = config.token_ids(module)
    if rows.shape[:-1] != (len(ids),):
        raise BadInputError(
            f"The trained tokens of {module} have shape {list(rows.shape)}, and "
            f"trainable_token_indices lists {len(ids)}. {_SAVE_AGAIN}"
        )
    return Tokens(tuple(ids), rows)


def _factors(
    config: AdapterConfig, module: str, parts: Mapping[str, TensorInFile]
) -> tuple[TensorInFile, TensorInFile]:
    embedding = "lora_embedding_A" in parts
    factors = [f"lora_embedding_{side}" if embedding else f"lora_{side}" for side in "AB"]
    expected = {*factors, "lora_magnitude_vector"} if config.use_dora else set(factors)
    if parts.keys() != expected:
        raise BadInputError(
            f"For {module} the adapter has {', '.join(sorted(parts))}, and its {ADAPTER_CONFIG} "
            f"calls for {', '.join(sorted(expected))}. {_SAVE_AGAIN}"
        )
    a, b = (parts[name] for name in factors)
    if {len(a.shape), len(b.shape)} != {2}:
        raise UnsupportedModelError(
            f"The adapter's LoRA on {module} is not covered: only linear layers, embeddings and "
            f"experts are, not convolutions. {MERGE_IT}"
        )
    return a, b


def _lora(config: AdapterConfig, module: str, parts: Mapping[str, TensorInFile]) -> Lora:
    (a, b), path = _factors(config, module, parts), config.pattern_path(module)
    if {a.shape[0], b.shape[1]} != {rank := config.rank(path)}:
        raise BadInputError(
            f"The adapter's {module} has rank {a.shape[0]}, and r and rank_pattern give {rank}. "
            f"Use the {ADAPTER_CONFIG} that the weights were saved with."
        )
    lengths = parts.get("lora_magnitude_vector")
    if lengths and lengths.shape != b.shape[:1]:
        raise BadInputError(f"The DoRA magnitudes of {module} do not fit it. {_SAVE_AGAIN}")
    return Lora(a, b, config.scale(path), lengths, embedding="lora_embedding_A" in parts)

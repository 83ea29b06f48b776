"""`adapter_config.json`. A setting that could change the mathematics is implemented or refused."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from onnxmill.errors import BadInputError, UnsupportedModelError, brief
from onnxmill.source.files import ADAPTER_CONFIG

Value = TypeVar("Value")

# Its name beside the base's files. Under PEFT's own, transformers would try to load it too.
STAGED_CONFIG = "onnxmill_adapter.json"
MERGE_IT = (
    "Merge the adapter with PEFT's `merge_and_unload()`, save the model and its tokenizer, and "
    "export that folder."
)

# These steered the training, or the tensors tell their effect. PEFT ignores `fan_in_fan_out` on
# the plain linear layers that every family has.
_NO_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "inference_mode", "runtime_config", "fan_in_fan_out", "merge_weights"),
    *("init_lora_weights", "eva_config", "corda_config", "loftq_config"),
}
_PARAMETERS = ("gate_up_proj", "down_proj", "weight")
# The others subtract their first update from the base, so it is no longer the one that is named.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


def _check_pattern(pattern: str) -> str:
    try:
        _suffix_pattern(pattern)
    except re.error as error:
        raise ValueError(f"it is no regular expression ({error})") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_check_pattern)]


class AdapterConfig(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    base_model_name_or_path: str | None = None
    revision: str | None = None  # the base's
    r: PositiveInt
    lora_alpha: FiniteFloat
    rank_pattern: dict[Pattern, PositiveInt] = {}
    alpha_pattern: dict[Pattern, FiniteFloat] = {}
    target_parameters: list[str] = []
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    ensure_weight_tying: bool = False
    # Ours: the base's own config.json ties its head, though the staged one may not.
    tied_base: bool = False

    @classmethod
    def parse(cls, data: bytes, origin: str) -> Self:
        name = f"The {ADAPTER_CONFIG} of {origin}"
        try:
            keys = json.loads(data)
        except ValueError as error:
            raise BadInputError(f"{name} is not valid JSON ({error}). Correct it.") from None
        if not isinstance(keys, dict) or not keys.get("peft_type"):
            raise BadInputError(f"{name} has no peft_type. Name a folder that PEFT saved.")
        keys = {key: value for key, value in keys.items() if value is not None}
        _check_covered(keys, name)
        try:
            config = cls.model_validate(keys)
        except ValidationError as error:
            mistake = error.errors()[0]
            raise BadInputError(
                f"{name} has a bad {mistake['loc'][0]}: {mistake['msg']}. Correct it."
            ) from None
        for target in config.target_parameters:
            if target.rpartition(".")[2] not in _PARAMETERS:
                raise UnsupportedModelError(
                    f"{name} has {brief(target)} in target_parameters, and only experts and "
                    f"routers are covered. {MERGE_IT}"
                )
        return config

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def pattern_path(self, module: str) -> str:
        """What the patterns are matched against. For a router, PEFT targets the weight itself."""
        weight = f"{module}.weight"
        return weight if _is_among(weight, self.target_parameters) else module

    def saves(self, module: str) -> bool:
        return _is_among(module, self.modules_to_save)

    def token_ids(self, module: str) -> list[int]:
        listed = self.trainable_token_indices
        if isinstance(listed, list):
            return listed
        # A tied head is saved with the embedding's tokens, though only the embedding is listed.
        paths = (module, "model.embed_tokens", "model.language_model.embed_tokens")
        return next((ids for p in paths for name, ids in listed.items() if p.endswith(name)), [])


def _check_covered(keys: Mapping[str, Any], name: str) -> None:
    def refusal(key: str, remedy: str) -> UnsupportedModelError:
        value = keys[key]
        setting = key if isinstance(value, list | dict) else f"{key} to {brief(value)}"
        return UnsupportedModelError(f"{name} sets {setting}, which is not covered. {remedy}")

    if keys["peft_type"] != "LORA":
        raise refusal("peft_type", f"Only LORA is. {MERGE_IT}")
    if keys.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise refusal("task_type", "Export an adapter that was trained as CAUSAL_LM.")
    if keys.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise refusal("init_lora_weights", f"It alters the base's weights. {MERGE_IT}")
    if keys.get("alora_invocation_tokens"):
        raise refusal(
            "alora_invocation_tokens", "It acts on part of a prompt, so nothing merges it."
        )
    # PEFT turns each variant on with a flag, a list or a table, so those of later releases are
    # refused too. A lone number or name only tunes a variant.
    for key in sorted(keys.keys() - AdapterConfig.model_fields.keys() - _NO_EFFECT):
        if keys[key] and isinstance(keys[key], bool | list | dict):
            raise refusal(key, MERGE_IT)


def _is_among(path: str, suffixes: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{suffix}") for suffix in suffixes)


def _suffix_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")


def _first_match(patterns: Mapping[str, Value], module: str, default: Value) -> Value:
    matches = (value for key, value in patterns.items() if _suffix_pattern(key).fullmatch(module))
    return next(matches, default)

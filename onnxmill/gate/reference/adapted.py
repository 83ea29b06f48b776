"""A LoRA adapter, merged in PyTorch and apart from the builder's merge.

The head is always worked out as PEFT would run it. If the export kept it tied by mistake, the
gate then sees a difference.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from onnxmill.errors import BadInputError
from onnxmill.gate.reference.adapted_experts import AdaptedExperts
from onnxmill.gate.reference.scaled import Scaled, Tensors

_TABLE, _HEAD = "embed_tokens.weight", "lm_head.weight"
_PEFT_WORDS = {"base_layer", "original_module", "token_adapter", "modules_to_save", "default"}
_UPDATES = {
    *("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"),
    *("lora_magnitude_vector", "trainable_tokens_delta"),
}
_TEXT_MODEL = re.compile(r"(layers|embed_tokens\w*|\w*norm|per_layer_\w+|lm_head)\.")
_ON_EXPERTS = re.compile(r"(layers\.\d+\.).*\bexperts\.weight")
# Products are taken over fixed blocks of rows, so that a row's bits do not depend on the read.
_ROWS = 256


class Adapted:
    def __init__(self, base: Scaled, adapter: Tensors, config: Mapping[str, Any]) -> None:
        self._base, self._adapter, self._config = base, adapter, config
        self._column_norms: dict[str, torch.Tensor] = {}
        # A tensor's short name -> each role that the adapter has for it -> the adapter's key
        keys: dict[str, dict[str, str]] = {}
        on_experts: dict[str, list[str]] = {}
        for key in adapter.names:
            name, role = self._sort(key)
            if stacked := _ON_EXPERTS.fullmatch(name):
                on_experts.setdefault(stacked[1], []).extend([key] * (role == "lora_A"))
            elif _TEXT_MODEL.match(name):
                keys.setdefault(name, {})[role] = key

        names = {_short(name): name for name in base.names}
        self._starts = {name: name for name in base.names}
        if keys.keys() & {_TABLE, _HEAD} and (
            config["tied_base"] or not names.keys() >= {_TABLE, _HEAD}
        ):
            self._untie(names, keys.setdefault(_TABLE, {}), keys.setdefault(_HEAD, {}))
        if strays := keys.keys() - names.keys():
            raise BadInputError(
                f"The adapter changes {min(strays)}, which its base lacks. "
                "Set `base` to the model that it was trained on."
            )
        self._keys = {names[name]: roles for name, roles in keys.items()}
        self._experts: dict[str, AdaptedExperts] = {}
        for layer, factors in on_experts.items():
            stored = [name for short, name in names.items() if short.startswith(layer)]
            experts = AdaptedExperts(base, stored, adapter, factors, self._scaling)
            self._experts |= dict.fromkeys(experts.targets, experts)
        self.names = set(self._starts)
        self.derived = base.derived | self._keys.keys() | self._experts.keys()

    def shape(self, name: str) -> list[int]:
        holder, key = self._start(name)
        return holder.shape(key)

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        if name in self._experts:
            return self._experts[name].read(name, rows)
        if name not in self._keys:
            return self._base.read(name, rows)
        first, stop, step = rows.indices(self.shape(name)[0])
        low, high = first // _ROWS * _ROWS, -(-stop // _ROWS) * _ROWS
        weight, keys = self._updated(name, low, high), self._keys[name]
        if "lora_magnitude_vector" in keys:
            magnitude = self._read(keys["lora_magnitude_vector"])
            if "lora_embedding_A" in keys:
                weight *= magnitude / self._norms_of_columns(name)
            else:
                weight *= (magnitude[low:high] / weight.norm(dim=1))[:, None]
        return weight[first - low : stop - low : step].contiguous()

    def _sort(self, key: str) -> tuple[str, str]:
        """The tensor that an adapter's key bears on, and its role."""
        words = key.split(".")
        if role := next((word for word in words if word in _UPDATES), None):
            words = [*words[: words.index(role)], "weight"]
        elif "base_layer" in words or "original_module" in words:
            role = "frozen"
        else:
            saved = (f".{module}." in f".{key}" for module in self._config["modules_to_save"])
            role = "copy" if "modules_to_save" in words or any(saved) else "frozen"
        return _short(".".join(word for word in words if word not in _PEFT_WORDS)), role

    def _untie(self, names: dict[str, str], table: dict[str, str], head: dict[str, str]) -> None:
        """Both start from the one weight that they shared."""
        stored = names.get(_TABLE) or names[_HEAD]
        outer = "language_model." * stored.startswith("language_model.")
        for short, full in ((_TABLE, f"{outer}model.{_TABLE}"), (_HEAD, f"{outer}{_HEAD}")):
            self._starts.setdefault(names.setdefault(short, full), stored)
        if "frozen" in head:
            table.setdefault("frozen", head["frozen"])
        follows = ["frozen"]
        follows += ["copy"] if self._config["ensure_weight_tying"] else []
        follows += [] if "copy" in head else ["trainable_tokens_delta"]
        head |= {role: table[role] for role in follows if role in table and role not in head}

    def _start(self, name: str) -> tuple[Tensors | Scaled, str]:
        keys = self._keys.get(name, {})
        whole = keys.get("copy") or keys.get("frozen")
        return (self._adapter, whole) if whole else (self._base, self._starts[name])

    def _updated(self, name: str, low: int, high: int) -> torch.Tensor:
        """Rows `low` to `high`, before DoRA."""
        holder, start = self._start(name)
        rows, keys = slice(low, min(high, holder.shape(start)[0])), self._keys[name]
        weight = holder.read(start, rows).to(torch.float32, copy=holder is self._adapter)
        if key := keys.get("trainable_tokens_delta"):
            ids = torch.tensor(self._token_ids(key))
            inside = (ids >= low) & (ids < high)
            weight[ids[inside] - low] = self._read(key)[inside]
        if key := keys.get("lora_A"):
            left, right = self._read(keys["lora_B"], rows), self._read(key)
        elif key := keys.get("lora_embedding_A"):
            left = self._read(key, (slice(None), rows)).T.contiguous()
            right = self._read(keys["lora_embedding_B"]).T
        else:
            return weight
        scaling = self._scaling(key.partition(".lora_")[0], rank=len(right))
        for block, factor in zip(weight.split(_ROWS), left.split(_ROWS), strict=True):
            block.addmm_(factor, right, alpha=scaling)
        return weight

    def _norms_of_columns(self, name: str) -> torch.Tensor:
        if name not in self._column_norms:
            starts = range(0, self.shape(name)[0], 8 * _ROWS)
            parts = [self._updated(name, low, low + 8 * _ROWS).norm(dim=0) for low in starts]
            self._column_norms[name] = torch.stack(parts).norm(dim=0)
        return self._column_norms[name]

    def _scaling(self, module: str, rank: int) -> float:
        if any(f".{module}.weight".endswith(f".{p}") for p in self._config["target_parameters"]):
            module += ".weight"
        alpha = self._config["lora_alpha"]
        for pattern, special in self._config["alpha_pattern"].items():
            if re.search(rf"(^|\.)({pattern})$", module):
                alpha = special
                break
        return float(alpha / rank ** (0.5 if self._config["use_rslora"] else 1))

    def _token_ids(self, key: str) -> Any:
        ids = self._config["trainable_token_indices"]
        if isinstance(ids, dict):
            own = [module for module in ids if f"{module}.token_adapter." in key]
            return ids[(own or [module for module in ids if module.endswith("embed_tokens")])[0]]
        return ids

    def _read(self, key: str, rows: slice | tuple[slice, slice] = slice(None)) -> torch.Tensor:
        return self._adapter.read(key, rows).to(torch.float32, copy=True)


def _short(name: str) -> str:
    """Without the holders and spellings that differ between the files and the loaded model."""
    words = name.replace("block_sparse_moe", "mlp").replace("router.layer", "router").split(".")
    while words[0] in ("model", "language_model"):
        del words[0]
    return ".".join(words)

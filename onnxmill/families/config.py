"""Typed access to `config.json`, with errors that name the key."""

import json
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from onnxmill.errors import BadInputError, UnsupportedModelError

# The usual entries of `layer_types`.
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / "config.json").read_bytes())
        except FileNotFoundError:
            raise BadInputError(
                "The model has no config.json. Point to a folder that `save_pretrained` wrote."
            ) from None
        except ValueError as error:
            raise BadInputError(f"config.json is not valid JSON ({error}). Correct it.") from None
        if not isinstance(values, dict):
            raise BadInputError("config.json must hold a JSON object. Correct it.")
        return cls(values)

    def with_defaults(self, **defaults: object) -> "Config":
        """Fill in absent keys. An explicit null stays, as it does in transformers."""
        return Config({**defaults, **self.values})

    def with_values(self, **values: object) -> "Config":
        return Config({**self.values, **values})

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def size(self, key: str) -> int:
        value = self.get(key)
        if type(value) is not int or value <= 0:
            self._malformed(key, "a positive whole number")
        return value

    def optional_size(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key)

    def size_or_zero(self, key: str) -> int:
        return self.size(key) if self.get(key) else 0

    def number(self, key: str) -> float:
        if not _is_positive(self.get(key)):
            self._malformed(key, "a positive number")
        return float(self.get(key))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.get(key) else None

    def numbers(self, key: str, count: int) -> list[float]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != count or not all(map(_is_positive, value)):
            self._malformed(key, f"a list of {count} positive numbers")
        return value

    def indices(self, key: str, of: str) -> list[int]:
        value = self.get(key)
        if not isinstance(value, list) or not all(type(i) is int and i >= 0 for i in value):
            self._malformed(key, f"a list of {of}")
        return value

    def flag(self, key: str) -> bool:
        if self.get(key) not in (None, True, False):
            self._malformed(key, "true or false")
        return bool(self.get(key))

    def table(self, key: str) -> Mapping[str, Any]:
        value = self.get(key) or {}
        if not isinstance(value, dict):
            self._malformed(key, "an object")
        return value

    def layer_types(self, full_by_default: Container[int], other: str = SLIDING) -> list[str]:
        """As `layer_types` lists them. Without that key, the layers given have full attention."""
        layers = range(self.size("num_hidden_layers"))
        kinds = self.get("layer_types") or [FULL if i in full_by_default else other for i in layers]
        if not isinstance(kinds, list) or len(kinds) != len(layers):
            self._malformed("layer_types", f"a list of {len(layers)} names, one for each layer")
        if any(kind not in (FULL, other) for kind in kinds):
            self.refuse("layer_types")
        return kinds

    def every(self, period: int) -> range:
        """The layers that end a run of `period`."""
        return range(period - 1, self.size("num_hidden_layers"), period)

    def require(self, key: str, *implemented: object) -> None:
        """Refuse a setting that changes the mathematics, unless it is null or implemented."""
        if self.get(key) is not None and self.get(key) not in implemented:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        raise UnsupportedModelError(
            f"config.json sets {key} to {self._shown(key)}, which the native exporter does not "
            "implement. `--exporter optimum` may handle this model."
        )

    def _malformed(self, key: str, expected: str) -> NoReturn:
        raise BadInputError(
            f"In config.json, {key} must be {expected}, and is {self._shown(key)}. Correct it."
        )

    def _shown(self, key: str) -> str:
        return json.dumps(self.get(key))[:80] if key in self.values else "missing"


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf

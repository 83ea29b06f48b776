"""Rotary frequencies from a config.

Each step rounds to float32 where PyTorch does. A frequency's last bit, times a position in the
thousands, is visible in the logits.
"""

import math

import numpy as np
from numpy.typing import NDArray

from onnxmill.families.architecture import Rope
from onnxmill.families.config import Config


def rope_settings(config: Config) -> Config:
    """One flat table, whether transformers 4 or 5 saved the config."""
    nested = config.table("rope_scaling") or config.table("rope_parameters")
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    kind = nested.get("rope_type") or nested.get("type") or "default"
    return Config({**shared, **nested, "rope_type": kind})


def frequencies(base: float, dims: int, factors: list[float] | None = None) -> NDArray[np.float32]:
    """1 / (factor[i] * base^(2i / dims)), for each of the dims / 2 pairs."""
    exponents = np.arange(0, dims, 2, dtype=np.float32) / np.float32(dims)
    periods = (base ** exponents.astype(np.float64)).astype(np.float32)
    if factors is not None:
        periods *= np.array(factors, np.float32)
    return np.reciprocal(periods)


def as_rope(values: NDArray[np.floating], amplitude: float = 1.0) -> Rope:
    return Rope(tuple(values.tolist()), amplitude)


def long_context_amplitude(stretch: float, original_length: int) -> float:
    return math.sqrt(1 + math.log(stretch) / math.log(original_length)) if stretch > 1 else 1.0


def whole_head_rope(config: Config, head_size: int) -> Rope:
    """Plain, linearly scaled or Llama-3 RoPE."""
    settings = rope_settings(config)
    settings.require("partial_rotary_factor", 1)
    plain = frequencies(settings.number("rope_theta"), head_size)
    settings.require("rope_type", "default", "linear", "llama3")
    match settings.get("rope_type"):
        case "linear":
            return as_rope(plain / settings.number("factor"))
        case "llama3":
            return as_rope(_slow_long_waves(plain, settings))
    return as_rope(plain)


def _slow_long_waves(plain: NDArray[np.float32], settings: Config) -> NDArray[np.floating]:
    """Waves longer than the original context slow down by `factor`; short ones keep their pace."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = settings.size("original_max_position_embeddings") / (2 * math.pi / plain)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    slowed: NDArray[np.floating] = (1 - kept) * plain / settings.number("factor") + kept * plain
    return slowed

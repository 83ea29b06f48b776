"""Rotary frequencies from a config.

Each step rounds to float32 where PyTorch does. A frequency's last bit, times a position in the
thousands, is visible in the logits.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from onnxmill.families.architecture import Rope
from onnxmill.families.config import FULL, SLIDING, Config


def rope_settings(config: Config) -> Config:
    """One flat table, whether transformers 4 or 5 saved the config."""
    nested = config.table("rope_scaling") or config.table("rope_parameters")
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    kind = nested.get("rope_type") or nested.get("type") or "default"
    return Config({**shared, **nested, "rope_type": kind})


def with_usual_rope(config: Config, usual: Mapping[str, object]) -> Config:
    """A family's own default, which stands in for null too."""
    return config.with_values(rope_parameters=config.table("rope_parameters") or usual)


def of_layer_type(config: Config, kind: str) -> Config:
    """The config as one type of layer reads it. Untyped scaling is for full attention."""
    stated, scaling = config.table("rope_parameters"), config.table("rope_scaling")
    by_type = FULL in stated or SLIDING in stated
    own = Config(stated).table(kind) if by_type else stated
    if kind == FULL:
        return config.with_values(rope_parameters={**own, **scaling}, rope_scaling=None)
    if not by_type:
        own = {key: own[key] for key in own.keys() & {"rope_theta"}}
    base = config.get("rope_local_base_freq") or config.get("rope_theta")
    return config.with_values(rope_parameters=own, rope_scaling=None, rope_theta=base)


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
    rope_settings(config).require("partial_rotary_factor", 1)
    return scaled_rope(config, head_size)


def rotated_size(config: Config, head_size: int) -> int:
    settings = rope_settings(config)
    size = int(head_size * (settings.optional_number("partial_rotary_factor") or 1))
    if size not in range(2, head_size + 1, 2):
        settings.refuse("partial_rotary_factor")
    return size


def scaled_rope(config: Config, dims: int) -> Rope:
    """Plain, linearly scaled, Llama-3 or YaRN RoPE."""
    settings = rope_settings(config)
    plain = frequencies(settings.number("rope_theta"), dims)
    settings.require("rope_type", "default", "linear", "llama3", "yarn")
    match settings.get("rope_type"):
        case "linear":
            return as_rope(plain / settings.number("factor"))
        case "llama3":
            return as_rope(_slow_long_waves(plain, settings))
        case "yarn":
            return _yarn(config, dims)
    return as_rope(plain)


def original_length(config: Config) -> int:
    """The context that the model had before its RoPE was stretched."""
    key = "original_max_position_embeddings"
    stated = config.optional_size(key) or rope_settings(config).optional_size(key)
    return stated or config.size("max_position_embeddings")


def _yarn(config: Config, dims: int) -> Rope:
    """Pairs that turn often in the original context keep their pace, and slow ones slow down."""
    settings, length = rope_settings(config).with_defaults(truncate=True), original_length(config)
    if (base := settings.number("rope_theta")) <= 1:
        settings.refuse("rope_theta")
    factor = settings.optional_number("factor") or config.size("max_position_embeddings") / length

    def pair_that_turns(times: float) -> float:
        return dims * math.log(length / (times * 2 * math.pi)) / (2 * math.log(base))

    first = pair_that_turns(settings.optional_number("beta_fast") or 32)
    last = pair_that_turns(settings.optional_number("beta_slow") or 1)
    if settings.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    pairs = np.arange(dims // 2, dtype=np.float32)
    kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    slowed = frequencies(base, dims, [factor] * len(pairs))
    blended = slowed * (1 - kept) + frequencies(base, dims) * kept
    return as_rope(blended, _yarn_amplitude(settings, factor))


def _yarn_amplitude(settings: Config, factor: float) -> float:
    def growth(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    above, below = (settings.optional_number(key) for key in ("mscale", "mscale_all_dim"))
    usual = growth(above) / growth(below) if above and below else growth(1)
    return settings.optional_number("attention_factor") or usual


def _slow_long_waves(plain: NDArray[np.float32], settings: Config) -> NDArray[np.floating]:
    """Waves longer than the original context slow down by `factor`; short ones keep their pace."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = settings.size("original_max_position_embeddings") / (2 * math.pi / plain)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    slowed: NDArray[np.floating] = (1 - kept) * plain / settings.number("factor") + kept * plain
    return slowed

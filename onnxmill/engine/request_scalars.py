"""Numbers and booleans as spreadsheets, shells and pandas write them: "40", 40.0, "True".

What could mean two things is left as it came, for the field's own check to refuse.
"""

import re
from collections.abc import Callable, Mapping

# Not "1.000", which is a thousand in much of the world.
_WHOLE = re.compile(r"\s*([+-]?[0-9]{1,30})(\.00?)?\s*")
_DECIMAL = re.compile(r"\s*[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?\s*")
_EXACT_FLOATS = 2**53
_TRUTH = {"true": True, "false": False}


def as_meant(name: str, value: object) -> object:
    return _READERS[name](value) if name in _READERS else value


def _whole(value: object) -> object:
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value)):
        return int(match[1])
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_FLOATS:
        return int(value)
    return value


def _decimal(value: object) -> object:
    return float(value) if isinstance(value, str) and _DECIMAL.fullmatch(value) else value


def _count_or_truth(value: object) -> object:
    value = _whole(value)
    return _TRUTH.get(value.strip().lower(), value) if isinstance(value, str) else value


def _truth(value: object) -> object:
    value = _count_or_truth(value)
    return bool(value) if isinstance(value, int) and value in (0, 1) else value


def _token_ids(value: object) -> object:
    return [_whole(one) for one in (value if isinstance(value, list | tuple) else [value])]


def _biases(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    return {token: _decimal(bias) for token, bias in value.items()}


_READERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "n", "best_of", "num_beams"), _whole),
    **dict.fromkeys(("top_k", "top_logprobs", "seed"), _whole),
    **dict.fromkeys(("temperature", "top_p", "min_p"), _decimal),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), _decimal),
    **dict.fromkeys(("echo", "ignore_eos", "stream"), _truth),
    **dict.fromkeys(("skip_special_tokens", "parse_special_tokens"), _truth),
    "logprobs": _count_or_truth,
    "stop_token_ids": _token_ids,
    "logit_bias": _biases,
}

"""Numbers and booleans as spreadsheets, shells and pandas write them: "40", 40.0, "True".

What could mean two things is left as it came, for the field's own check to refuse.
"""

import re
from collections.abc import Callable, Mapping
from typing import get_type_hints

from onnxmill.config.chat import CHAT_SWITCHES
from onnxmill.config.sampling import SamplingFields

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


_BY_TYPE: dict[object, Callable[[object], object]] = {
    **dict.fromkeys((int, int | None), _whole),
    **dict.fromkeys((float, float | None), _decimal),
    **dict.fromkeys((bool, bool | None), _truth),
    tuple[int, ...]: _token_ids,
    dict[int, float]: _biases,
}
_TYPES = get_type_hints(SamplingFields)
_READERS = {
    **{name: _BY_TYPE[kind] for name, kind in _TYPES.items() if kind in _BY_TYPE},
    **dict.fromkeys(("max_completion_tokens", "best_of", "top_logprobs"), _whole),
    **dict.fromkeys(("stream", *CHAT_SWITCHES), _truth),
    "logprobs": _count_or_truth,
}

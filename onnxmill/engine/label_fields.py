"""A request's `labels`, and the fields that cannot go with them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from onnxmill.config.sampling import SamplingFields
from onnxmill.engine.request_fields import read_text
from onnxmill.errors import RequestError, brief, invalid

MAX_LABELS = 256
MAX_LABEL_LENGTH = 256

# Each would ask for another answer than the likeliest label. By name, the value that does not.
_NEUTRAL = {
    name: SamplingFields().model_dump()[name]
    for name in ("n", "num_beams", "echo", "ignore_eos", "logit_bias")
} | {"logprobs": None, "json_schema": None}


def take_labels(fields: dict[str, Any]) -> tuple[str, ...]:
    given = fields.pop("guided_choice", fields.pop("labels", None))
    if given is None:
        return ()
    if not isinstance(given, list | tuple) or not 2 <= len(given) <= MAX_LABELS:
        raise invalid("labels", f"must be a list of 2 to {MAX_LABELS} texts")
    labels = tuple(read_text(label, "labels") for label in given)
    if not all(label.strip() and len(label) <= MAX_LABEL_LENGTH for label in labels):
        raise invalid("labels", f"takes texts of 1 to {MAX_LABEL_LENGTH} characters")
    [(label, count)] = Counter(labels).most_common(1)
    if count > 1:
        raise invalid("labels", f"has {brief(label)} twice. Remove one")
    return labels


def check_beside_labels(request: Mapping[str, Any]) -> None:
    if name := next((name for name in _NEUTRAL if request[name] != _NEUTRAL[name]), None):
        name = "response_format" if name == "json_schema" else name
        message = f"`{name}` cannot go with `labels`. Remove one of them."
        raise RequestError(message, "unsupported_parameter", name)
    for stop in request["stop"]:
        if any(stop in label for label in request["labels"]):
            raise invalid("stop", f"has {brief(stop)}, which is part of a label. Remove it")

"""ONNX Runtime's session options as plain data: the same keys in Python, flags and YAML."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

AFFINITIES = "session.intra_op_thread_affinities"

# By our name, the members of `onnxruntime.GraphOptimizationLevel`.
LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}

_SWITCHES = {"true": "1", "false": "0"}
_PROCESSOR = r"[1-9][0-9]{0,4}"
_PROCESSORS = re.compile(rf"{_PROCESSOR}-{_PROCESSOR}|{_PROCESSOR}(,{_PROCESSOR})*")


class SessionSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    graph_optimization_level: Literal["disable", "basic", "extended", "all"] = "all"
    intra_op_num_threads: int | None = Field(None, ge=1, le=4096)
    # The lengths are ONNX Runtime's limits.
    session_config_entries: dict[
        Annotated[str, Field(min_length=1, max_length=1024)], Annotated[str, Field(max_length=8192)]
    ] = {}

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        """A flag's value is JSON text."""
        if isinstance(given, str):
            try:
                given = json.loads(given)
            except (ValueError, RecursionError):
                raise ValueError(
                    'must be a JSON object, such as {"intra_op_num_threads": 4}'
                ) from None
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if value is not None}
        return given

    @field_validator("graph_optimization_level", mode="before")
    @classmethod
    def _our_name(cls, level: object) -> object:
        theirs = getattr(level, "name", level)
        return next((ours for ours, name in LEVELS.items() if name == theirs), level)

    @field_validator("session_config_entries", mode="before")
    @classmethod
    def _switches_as_digits(cls, entries: object) -> object:
        """ONNX Runtime takes anything but 1 for off, `true` included."""
        if not isinstance(entries, Mapping):
            return entries
        return {key: _SWITCHES.get(str(value).lower(), value) for key, value in entries.items()}

    @field_validator("session_config_entries")
    @classmethod
    def _check_affinities(cls, entries: dict[str, str]) -> dict[str, str]:
        if AFFINITIES in entries:
            pinned_processors(entries[AFFINITIES])
        return entries

    @property
    def sets_threads(self) -> bool:
        return bool(self.intra_op_num_threads) or AFFINITIES in self.session_config_entries


def pinned_processors(affinities: str) -> list[list[int]]:
    """For each thread but the calling one, the processors that it may use, counted from 1."""
    threads = []
    for group in affinities.split(";"):
        numbers = list(map(int, re.split("[,-]", group))) if _PROCESSORS.fullmatch(group) else []
        threads.append(
            list(range(numbers[0], numbers[1] + 1)) if "-" in group and numbers else numbers
        )
    if not all(threads):
        raise ValueError(
            f"{AFFINITIES} cannot be {affinities!r}. For each thread but the first, give "
            "processors counted from 1, as in 2;3;4 or 3,4;5-8."
        )
    return threads

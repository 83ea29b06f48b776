"""The settings of `onnxmill api`, from its YAML file and its flags."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from onnxmill.config.files import Size, beside, model_beside, read_keys, validated
from onnxmill.config.runtime import RuntimeSettings, Store

KEY_VARIABLE = "ONNXMILL_API_KEY"


class ApiConfig(RuntimeSettings):
    model: str = Field(min_length=1)
    store: Store = None
    host: str = Field("127.0.0.1", min_length=1, description=f"Off loopback, set {KEY_VARIABLE}.")
    port: int = Field(8000, ge=0, le=65535, description="0 takes a free one.")
    api_key: SecretStr | None = None
    max_requests: int = Field(256, ge=1)
    max_body_size: Size = "2MB"

    @classmethod
    def load(cls, path: Path | None, **overrides: Any) -> Self:
        keys = read_keys(path) if path else {}
        if key := os.environ.get(KEY_VARIABLE):
            keys["api_key"] = key
        flags = {name: value for name, value in overrides.items() if value is not None}
        config = validated(cls, keys | flags, path or "api")
        if path is None:
            return config
        places = {
            "model": model_beside(path, config.model),
            "store": config.store and beside(path, config.store),
        }
        # A path in a flag starts at the current folder.
        return config.model_copy(update={key: places[key] for key in places.keys() - flags.keys()})

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
            raise ValueError(f"it, or {KEY_VARIABLE}, must be ASCII text with no spaces")
        return key

    @model_validator(mode="after")
    def _needs_a_key_off_loopback(self) -> Self:
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(
                f"Other machines could reach {self.host}, so it needs an API key. Set "
                f"{KEY_VARIABLE} or `api_key`, or listen on 127.0.0.1"
            )
        return self


def is_loopback(host: str) -> bool:
    """Other names are not looked up: what they resolve to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"

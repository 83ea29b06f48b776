"""Model names, tags, versions and references. Each becomes part of a key, so each is checked."""

import re
from dataclasses import dataclass
from typing import Self

from onnxmill.errors import BadInputError

DEFAULT_TAG = "latest"
VERSION_LENGTH = 16

# Lower case only: on macOS, two names that differ in case would share a folder.
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}")
_VERSION = re.compile(rf"[0-9a-f]{{{VERSION_LENGTH}}}")
_VERSION_START = re.compile(rf"[0-9a-f]{{4,{VERSION_LENGTH}}}")
_RULE = "up to 100 lower-case letters, digits, '.', '_' and '-', starting with a letter or digit"


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def is_version(text: str) -> bool:
    return _VERSION.fullmatch(text) is not None


def check_name(name: str) -> str:
    if not is_name(name):
        raise BadInputError(
            f"{name!r} is not a model name. Use {_RULE}, such as {default_name(name)!r}."
        )
    return name


def check_tag(tag: str) -> str:
    if not is_name(tag):
        example = default_name(tag) if tag else DEFAULT_TAG
        raise BadInputError(f"{tag!r} is not a tag. Use {_RULE}, such as {example!r}.")
    return tag


def check_version(version: str) -> str:
    if not is_version(version):
        raise BadInputError(f"{version!r} is not a version. `onnxmill models list` shows them.")
    return version


def default_name(source: str) -> str:
    """A model name made from the last part of a Hub id, a folder or a prefix."""
    last_part = source.rstrip("/").rpartition("/")[2].lower()
    return re.sub(r"[^a-z0-9._]+", "-", last_part).strip("-._")[:100] or "model"


@dataclass(frozen=True)
class Reference:
    """`name`, `name:tag` or `name@version`. A version may be cut short, as a git commit may."""

    name: str
    tag: str | None = None
    version: str | None = None

    def __str__(self) -> str:
        if self.version:
            return f"{self.name}@{self.version}"
        return f"{self.name}:{self.tag}" if self.tag else self.name

    @classmethod
    def parse(cls, text: str) -> Self:
        if "@" in text:
            name, _, version = text.partition("@")
            if not _VERSION_START.fullmatch(version):
                if is_name(version) and re.search("[g-z]", version):
                    raise BadInputError(
                        f"{version!r} is not a version. For a tag, write {name}:{version}."
                    )
                check_version(version)
            return cls(check_name(name), version=version)
        name, colon, tag = text.partition(":")
        return cls(check_name(name), tag=check_tag(tag) if colon else None)

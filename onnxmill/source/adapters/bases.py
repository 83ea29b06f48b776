"""Finds an adapter's base.

An adapter may be a stranger's, and a worker may hold credentials. So the adapter's own word leads
only to the Hub: a folder or a prefix is read only when the user names it.
"""

import re
from pathlib import Path

from onnxmill.errors import BadInputError, brief
from onnxmill.source.adapters.config import AdapterConfig
from onnxmill.source.download import Source, resolve_source
from onnxmill.source.files import is_adapter

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HASH = re.compile(r"[0-9a-fA-F]{7,40}")
SET_BASE = "pass --base, or set `base` in the recipe"


def resolve_base(config: AdapterConfig, named: str | None) -> Source:
    """`named` is the user's, and replaces both the adapter's model and its revision."""
    base = resolve_source(*split_revision(named)) if named else _adapters_own(config)
    if is_adapter(base.names):
        raise BadInputError(
            f"The base {base.origin} is an adapter too. Name a whole model: {SET_BASE}."
        )
    return base


def split_revision(base: str) -> tuple[str, str | None]:
    """`MODEL@REVISION`. A path may hold an @ of its own, so there only a hash counts."""
    model, _, revision = base.rpartition("@")
    pinned = _HUB_ID.fullmatch(model) or (model and _HASH.fullmatch(revision))
    return (model, revision) if pinned and not Path(base).is_dir() else (base, None)


def _adapters_own(config: AdapterConfig) -> Source:
    # The Hub's client is slow to import.
    from onnxmill.source.hub import HubSource

    name = config.base_model_name_or_path
    if not name:
        raise BadInputError(f"The adapter does not name its base. Name it: {SET_BASE}.")
    if not _HUB_ID.fullmatch(name):
        raise BadInputError(
            f"The adapter names its base as {brief(name)}, which is no Hub id: probably a path on "
            f"the trainer's machine. Say where that model is: {SET_BASE}."
        )
    try:
        return HubSource.resolve(name, config.revision)
    except BadInputError as error:
        raise type(error)(
            f"The adapter's base is looked for on the Hub alone. {error} "
            f"To take it from elsewhere, {SET_BASE}."
        ) from None

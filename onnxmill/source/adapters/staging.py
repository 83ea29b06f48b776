"""An adapter and its base as one source, which fills one model folder."""

import json
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.progress import Progress, silent
from onnxmill.source.adapters.bases import SET_BASE, resolve_base
from onnxmill.source.adapters.changes import Change, find_changes, saved_vocab_size, unties
from onnxmill.source.adapters.config import STAGED_CONFIG, AdapterConfig
from onnxmill.source.adapters.merging import check_token_ids
from onnxmill.source.download import Source
from onnxmill.source.files import (
    ADAPTER_CONFIG,
    CONFIG,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    is_adapter,
    weight_entry,
)
from onnxmill.source.quantization import check_quantization
from onnxmill.source.remote_code import needs_remote_code
from onnxmill.source.stored import StoredSource
from onnxmill.source.tensor_files import TensorInFile, list_streamed_tensors, list_tensors
from onnxmill.source.tokenizer_settings import read_json, read_settings

_TIE_KEYS = ("tie_word_embeddings", "tie_embedding")


@dataclass(frozen=True)
class AdaptedSource:
    """Its origin and revision are the adapter's. Its config.json and any code are the base's."""

    adapter: Source
    base: Source
    config: AdapterConfig
    user_named_base: bool

    @property
    def origin(self) -> str:
        return self.adapter.origin

    @property
    def revision(self) -> str:
        return self.adapter.revision

    @property
    def names(self) -> Collection[str]:
        return self.base.names

    def read(self, name: str) -> bytes:
        return self.base.read(name)

    def fetch_metadata(self, dest: Path) -> None:
        self.base.fetch_metadata(dest)
        self.check_base(dest)
        with TemporaryDirectory(dir=dest.parent) as scratch:
            changes = find_changes(self.config, self._list_tensors(Path(scratch, "weights")))
            self.adapter.fetch_metadata(own := Path(scratch, "metadata"))
            _overlay_tokenizer(own, dest)
        _write_configs(self.config, changes, dest)

    def fetch_weights(self, dest: Path, progress: Progress = silent) -> None:
        self.adapter.fetch_weights(dest, progress)
        self.base.fetch_weights(dest, progress)

    def check_unchanged(self) -> None:
        self.adapter.check_unchanged()
        self.base.check_unchanged()

    def check_base(self, folder: Path) -> None:
        """`folder` holds the base's config.json."""
        try:
            check_quantization(read_json(folder / CONFIG))
        except UnsupportedModelError as error:
            raise UnsupportedModelError(
                f"The adapter's base is {self.base.origin}. {error} To do so, {SET_BASE}."
            ) from None
        # Trust is given to code that somebody has read, not to whatever an adapter points at.
        if needs_remote_code(folder) and not self.user_named_base:
            raise BadInputError(
                f"The adapter's base, {self.base.origin}, comes with Python code that would have "
                f"to run, and an adapter may not choose that. Read the code, then name the base "
                f"yourself ({SET_BASE}) and add --trust-remote-code."
            )

    def _list_tensors(self, scratch: Path) -> dict[str, TensorInFile]:
        """A schedule does this on every run, so from a bucket it takes only the header."""
        adapter, name = self.adapter, weight_entry(self.adapter.names, self.origin)
        if isinstance(adapter, StoredSource) and name.endswith(".safetensors"):
            with adapter.storage.open(name) as file:
                return list_streamed_tensors(file, Path(name), adapter.weights[name].size)
        adapter.fetch_weights(scratch)
        return list_tensors(scratch / name)


def with_base(source: Source, base: str | None) -> Source:
    """`source` itself, unless it is an adapter. `base` is the user's setting."""
    if is_adapter(source.names):
        config = AdapterConfig.parse(source.read(ADAPTER_CONFIG), source.origin)
        return AdaptedSource(source, resolve_base(config, base), config, bool(base))
    if base:
        raise BadInputError(
            f"`base` is for a LoRA adapter, and {source.origin} holds a whole model. Remove it."
        )
    return source


def _overlay_tokenizer(own: Path, model: Path) -> None:
    """The adapter's files win, each kind as a whole, so that none of the base's can shadow them."""
    template = read_settings(own).get("chat_template") or read_settings(model).get("chat_template")
    for kind in (VOCABULARIES, TOKENIZER_SETTINGS):
        if any(any(own.glob(pattern)) for pattern in kind):
            for path in [path for pattern in kind for path in model.glob(pattern)]:
                path.unlink()
    shutil.copytree(own, model, ignore=shutil.ignore_patterns(ADAPTER_CONFIG), dirs_exist_ok=True)
    if template:
        (model / "chat_template.jinja").write_text(template, encoding="utf-8")


def _write_configs(adapter: AdapterConfig, changes: Mapping[str, Change], model: Path) -> None:
    """config.json comes to describe the merged model."""
    config = read_json(model / CONFIG)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    ties = [part[key] for part in (config, text) for key in _TIE_KEYS if key in part]
    adapter = adapter.model_copy(update={"tied_base": bool(ties) and all(ties)})

    if vocab_size := saved_vocab_size(changes):
        text["vocab_size"] = vocab_size
        if "vocab_size" in config:
            config["vocab_size"] = vocab_size
    for name, change in changes.items():
        if change.tokens and isinstance(rows := text.get("vocab_size"), int):
            check_token_ids(name, change.tokens, rows)
    if unties(adapter, changes):
        for part in (config, text):
            part |= {key: False for key in _TIE_KEYS if key in part or key == _TIE_KEYS[0]}

    (model / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (model / STAGED_CONFIG).write_text(adapter.model_dump_json(indent=2) + "\n", encoding="utf-8")

"""Turns a base's small files into those of the merged model."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxmill.source.adapters.changes import Change, find_changes, saved_vocab_size, unties
from onnxmill.source.adapters.config import STAGED_CONFIG, AdapterConfig
from onnxmill.source.adapters.merging import check_token_ids
from onnxmill.source.download import Source
from onnxmill.source.files import (
    ADAPTER_CONFIG,
    CONFIG,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    weight_entry,
)
from onnxmill.source.stored import StoredSource
from onnxmill.source.tensor_files import TensorInFile, list_streamed_tensors, list_tensors
from onnxmill.source.tokenizer_settings import read_json, read_settings

_TIE_KEYS = ("tie_word_embeddings", "tie_embedding")


def add_adapter(adapter: Source, config: AdapterConfig, model: Path) -> None:
    with TemporaryDirectory(dir=model.parent) as scratch:
        changes = find_changes(config, _list_tensors(adapter, Path(scratch, "weights")))
        adapter.fetch_metadata(own := Path(scratch, "metadata"))
        _overlay_tokenizer(own, model)
    _write_configs(config, changes, model)


def _list_tensors(adapter: Source, scratch: Path) -> dict[str, TensorInFile]:
    """A schedule does this on every run, so from a bucket it takes only the header."""
    name = weight_entry(adapter.names, adapter.origin)
    if isinstance(adapter, StoredSource) and name.endswith(".safetensors"):
        with adapter.storage.open(name) as file:
            return list_streamed_tensors(file, Path(name), adapter.weights[name].size)
    adapter.fetch_weights(scratch)
    return list_tensors(scratch / name)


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

"""Turns a model's tokenizer, however it was saved, into the two files that an artifact holds.

`tokenizer.json` alone decides the ids, the leading BOS included. `tokenizer_config.json` holds
the chat template and names the special tokens, as plain strings.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from onnxmill.errors import BadInputError
from onnxmill.source import tiktoken_vocabulary
from onnxmill.source.prompt_marks import unnamed_turn_end, without_appended_end
from onnxmill.source.tokenizer_settings import ROLES, processor_template, read_json, read_settings
from onnxmill.system.isolation import run_isolated

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

_OLDER_VOCABULARIES = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_REMEDY = "Save the tokenizer again with `save_pretrained`."
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class SpecialTokens:
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    pad_token_id: int | None


@dataclass(frozen=True)
class ConvertedTokenizer:
    files: dict[str, bytes]
    special: SpecialTokens
    # Where this departs from the model's files as they read. Each is part of the build's
    # fingerprint, so that a new kind of repair rebuilds just the models that need it.
    repairs: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))


def write_tokenizer(model: Path, out: Path) -> SpecialTokens:
    """Write the tokenizer files for the Hugging Face folder `model` into `out`."""
    converted = convert_tokenizer(model)
    out.mkdir(parents=True, exist_ok=True)
    for name, content in converted.files.items():
        (out / name).write_bytes(content)
    return converted.special


def convert_tokenizer(model: Path) -> ConvertedTokenizer:
    settings = read_settings(model)
    configs = [read_json(model / name) for name in ("config.json", "generation_config.json")]
    # A multimodal model keeps its vocabulary's size, and some of these ids, with its text model.
    if isinstance(text := configs[0].get("text_config"), dict):
        configs[0] = text | {key: value for key, value in configs[0].items() if value is not None}
    ends: set[int] = set()
    repairs = []
    if "chat_template" not in settings and (template := processor_template(model)):
        settings["chat_template"] = template
        repairs.append("the processor's chat template")

    if (model / tiktoken_vocabulary.FILE).exists():
        tokenizer = tiktoken_vocabulary.convert(model / tiktoken_vocabulary.FILE)
        settings = tiktoken_vocabulary.complete_settings(settings)
        ends.update(_named(tokenizer, tiktoken_vocabulary.END_OF_TURN))
        repairs.append("split as onnxruntime-genai can")
    else:
        tokenizer, overruled = _load(model)
        _add_tokens(tokenizer, settings)
        if overruled:
            repairs.append("the model's own over transformers' class")
    # A fine-tuning script often leaves these switched on, and they would cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def ids_of(role: str) -> list[int]:
        named = _named(tokenizer, settings[role]) if role in settings else []
        return named + [token_id for config in configs for token_id in _ids(config, f"{role}_id")]

    rows = next(iter(_ids(configs[0], "vocab_size")), math.inf)
    ends.update(ids_of("eos_token"))
    if (turn_end := unnamed_turn_end(tokenizer, settings, ends)) is not None and turn_end < rows:
        ends.add(turn_end)
        repairs.append(f"answers end at {tokenizer.id_to_token(turn_end)}")
    if (for_prompts := without_appended_end(tokenizer, ends)) is not None:
        tokenizer = for_prompts
        repairs.append("prompts get no EOS")
    pad = next(iter(ids_of("pad_token")), None)
    # onnxruntime-genai pads a batch with it, and the embedding has no such row.
    if pad is not None and pad >= rows:
        pad = None
        repairs.append("no padding beyond the embedding")

    settings |= _marks_added(tokenizer)
    files = {
        TOKENIZER: tokenizer.to_str(pretty=False),
        TOKENIZER_CONFIG: json.dumps(settings, indent=2, sort_keys=True) + "\n",
    }
    return ConvertedTokenizer(
        files={name: text.encode() for name, text in files.items()},
        special=SpecialTokens(next(iter(ids_of("bos_token")), None), tuple(sorted(ends)), pad),
        repairs=tuple(repairs),
    )


def _named(tokenizer: Tokenizer, token: str) -> list[int]:
    token_id = tokenizer.token_to_id(token)
    return [] if token_id is None else [token_id]


def _ids(config: dict[str, Any], key: str) -> list[int]:
    """The ids under `key`: one, a list or none. Some configs write none as -1."""
    value = config.get(key)
    listed = value if isinstance(value, list) else [value]
    return [token_id for token_id in listed if isinstance(token_id, int) and token_id >= 0]


def _load(model: Path) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether what transformers makes of it had to be overruled."""
    path = model / TOKENIZER
    if not path.exists():
        if not any((model / name).exists() for name in _OLDER_VOCABULARIES):
            raise BadInputError(
                f"The model has no tokenizer: none of {TOKENIZER}, "
                f"{', '.join(_OLDER_VOCABULARIES)} is there. Call the tokenizer's "
                "`save_pretrained` on the model's folder. Mistral's tekken.json is not read."
            )
        text, overruled = run_isolated(_convert_with_transformers, model)
        return Tokenizer.from_str(text), overruled
    try:
        saved = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise BadInputError(f"{path} is not a readable tokenizer ({error}). {_REMEDY}") from None
    # transformers rebuilds one that stems from SentencePiece as it loads it: the settings
    # decide where a space and a BOS go. For the others the file is the whole truth.
    if not _is_sentencepiece(saved):
        return saved, False
    rebuilt = Tokenizer.from_str(run_isolated(_convert_with_transformers, model)[0])
    return (rebuilt, False) if _is_sentencepiece(rebuilt) else (saved, True)


def _is_sentencepiece(tokenizer: Tokenizer) -> bool:
    return bool(getattr(tokenizer.model, "byte_fallback", False))


def _convert_with_transformers(model: Path) -> tuple[str, bool]:
    """Runs in a child process, because importing transformers imports torch.

    For some model types, version 5 pours any vocabulary into a byte-level class. The flag says
    that the class which the settings name was taken instead.
    """
    from transformers import AutoTokenizer, PretrainedConfig

    try:
        load = partial(AutoTokenizer.from_pretrained, model, trust_remote_code=False)
        loaded = load().backend_tokenizer
        alone = (model / "tokenizer.model").exists() and not (model / TOKENIZER).exists()
        if alone and not _is_sentencepiece(loaded):
            with suppress(ValueError, AttributeError):  # The settings may name no fast class.
                if _is_sentencepiece(named := load(config=PretrainedConfig()).backend_tokenizer):
                    return named.to_str(), True
        return loaded.to_str(), False
    except Exception as error:  # whatever the converter for that file format trips over
        raise BadInputError(
            f"transformers cannot turn this model's tokenizer into a {TOKENIZER} "
            f"({type(error).__name__}: {error}). Add that file to the model's folder."
        ) from None


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Add the tokens that only the settings know, as transformers does when it loads them."""
    declared = settings.get("added_tokens_decoder", {})
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token_id in sorted(declared, key=int):
        entry = declared[token_id]
        content = entry["content"]
        if content in known and entry.keys() == {"content"}:
            continue
        tokenizer.add_tokens([AddedToken(content, **{k: entry[k] for k in _FLAGS if k in entry})])
        if tokenizer.token_to_id(content) != int(token_id):
            raise BadInputError(
                f"The tokenizer's settings give {content!r} the id {token_id}, but its vocabulary "
                f"gives it {tokenizer.token_to_id(content)}. {_REMEDY}"
            )

    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for content in _special_tokens(settings):
        if content not in added:
            tokenizer.add_special_tokens([AddedToken(content, special=True, normalized=False)])


def _special_tokens(settings: dict[str, Any]) -> Iterator[str]:
    yield from (settings[role] for role in ROLES if role in settings)
    yield from settings.get("additional_special_tokens", ())


def _marks_added(tokenizer: Tokenizer) -> dict[str, bool]:
    """What `tokenizer.json` does, for the readers that go by the settings instead."""
    marks = tokenizer.encode("a").special_tokens_mask
    return {"add_bos_token": marks[:1] == [1], "add_eos_token": marks[1:][-1:] == [1]}

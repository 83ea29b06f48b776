"""Turns a model's tokenizer, however it was saved, into the two files that an artifact holds.

`tokenizer.json` alone decides the ids, the leading BOS included. `tokenizer_config.json` holds
the chat template and names the special tokens, as plain strings.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from onnxmill.errors import BadInputError
from onnxmill.source import tiktoken_vocabulary
from onnxmill.source.tokenizer_settings import ROLES, read_json, read_settings

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class SpecialTokens:
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    pad_token_id: int | None


def write_tokenizer(model: Path, out: Path) -> SpecialTokens:
    """Write the tokenizer files for the Hugging Face folder `model` into `out`."""
    settings = read_settings(model)
    configs = [read_json(model / name) for name in ("config.json", "generation_config.json")]
    stops = [token_id for config in configs for token_id in _ids(config, "eos_token_id")]

    if (model / tiktoken_vocabulary.FILE).exists():
        tokenizer = tiktoken_vocabulary.convert(model / tiktoken_vocabulary.FILE)
        settings = tiktoken_vocabulary.complete_settings(settings)
        stops.append(tokenizer.token_to_id(tiktoken_vocabulary.END_OF_TURN))
    else:
        tokenizer = _load(model)
        _add_tokens(tokenizer, settings)
        _honour_bos_setting(tokenizer, settings)
    # A fine-tuning script often leaves these switched on, and they would cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()

    out.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(out / TOKENIZER), pretty=False)
    (out / TOKENIZER_CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    def ids_of(role: str) -> list[int]:
        named = [tokenizer.token_to_id(settings[role])] if role in settings else []
        return named + [token_id for config in configs for token_id in _ids(config, f"{role}_id")]

    return SpecialTokens(
        bos_token_id=next(iter(ids_of("bos_token")), None),
        eos_token_ids=tuple(sorted({*stops, *ids_of("eos_token")})),
        pad_token_id=next(iter(ids_of("pad_token")), None),
    )


def _ids(config: dict[str, Any], key: str) -> list[int]:
    """The ids under `key`: one, a list or none. Some configs write none as -1."""
    value = config.get(key)
    listed = value if isinstance(value, list) else [value]
    return [token_id for token_id in listed if isinstance(token_id, int) and token_id >= 0]


def _load(model: Path) -> Tokenizer:
    path = model / TOKENIZER
    if not path.exists():
        raise BadInputError(f"{model} has no {TOKENIZER}.")
    try:
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise BadInputError(
            f"{path} is not a readable tokenizer ({error}). Save it again with `save_pretrained`."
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
                f"gives it {tokenizer.token_to_id(content)}. The files come from different "
                "saves: save the tokenizer again with `save_pretrained`."
            )

    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for content in _special_tokens(settings):
        if content not in added:
            tokenizer.add_special_tokens([AddedToken(content, special=True, normalized=False)])


def _special_tokens(settings: dict[str, Any]) -> Iterator[str]:
    yield from (settings[role] for role in ROLES if role in settings)
    yield from settings.get("additional_special_tokens", ())


def _honour_bos_setting(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Make `tokenizer.json` start a prompt as the settings say, and never end it with EOS.

    `add_eos_token` is a leftover of training: a prompt that ends with EOS is already over.
    """
    bos, eos = settings.get("bos_token"), settings.get("eos_token")
    probe = tokenizer.encode("a")
    marks = probe.special_tokens_mask
    starts_with_bos = bool(marks) and marks[0] == 1 and probe.tokens[0] == bos
    ends_with_eos = len(marks) > 1 and marks[-1] == 1 and probe.tokens[-1] == eos
    wants_bos = bos is not None and bool(settings.get("add_bos_token", starts_with_bos))
    if wants_bos != starts_with_bos or ends_with_eos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["BOS", "$A"] if wants_bos else ["$A"],
            special_tokens=(
                [{"id": "BOS", "ids": [tokenizer.token_to_id(bos)], "tokens": [bos]}]
                if wants_bos
                else []
            ),
        )
    settings.update(add_bos_token=wants_bos, add_eos_token=False)

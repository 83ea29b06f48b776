"""A model's vocabulary as llguidance needs it."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

import tokenizers
from llguidance import LLTokenizer

from onnxmill.engine.request import RequestError


def grammar_vocabulary(
    tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_ids: Sequence[int]
) -> LLTokenizer:
    parts = json.loads(tokenizer.to_str())
    # A token that was added without resizing the embeddings has no logit.
    parts["added_tokens"] = [one for one in parts["added_tokens"] if one["id"] < vocab_size]
    end_tokens = [token for token in eos_ids if token < vocab_size]
    if end_tokens:  # Otherwise llguidance looks for one by name.
        _make_unspellable(parts)
    width = max(vocab_size, tokenizer.get_vocab_size())
    try:
        return LLTokenizer(json.dumps(parts), width, end_tokens or None, LLTokenizer.json_slices())
    except ValueError as error:
        raise RequestError(
            f"This model's tokenizer cannot be held to JSON ({str(error)[:200]}). "
            "Remove `response_format`.",
            "unsupported_parameter",
            "response_format",
        ) from None


def _make_unspellable(parts: dict[str, Any]) -> None:
    """llguidance bars special tokens and those in angle brackets from JSON. Yet where a schema
    dictates text that spells one, it would allow only that token, and then fail on it."""
    aliases = {}
    for token in parts["added_tokens"]:
        spelling = token["content"]
        if token["special"] or (spelling.startswith("<") and spelling.endswith(">")):
            token["content"] = aliases[spelling] = f"<{uuid.uuid4().hex}>"
    model = parts["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {aliases.get(piece, piece): id for piece, id in model["vocab"].items()}
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            m for m in model["merges"] if aliases.keys().isdisjoint([*m, "".join(m)])
        ]

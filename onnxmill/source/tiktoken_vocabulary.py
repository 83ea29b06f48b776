"""Phi-3-small's tokenizer as a `tokenizer.json`, made from its tiktoken vocabulary file.

The model keeps its split pattern and special tokens in remote code, which is not run here.
The gate compares the result with that code's ids.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from onnxmill.errors import BadInputError

FILE = "cl100k_base.tiktoken"
END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|end|>"

# cl100k's pattern as first published, and as Llama 3 has it: onnxruntime-genai knows its branches
# by their spelling, and loads no other. tiktoken's later one keeps a text's trailing white space
# whole, which changes no id, since no token of this vocabulary has a space after its last line end.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# In id order, starting right after the file's last rank: 100256 to 100351 in the real model.
_SPECIAL_TOKENS = (
    "<|dummy_id_2|>",
    END_OF_TEXT,
    *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
    *("<|system|>", "<|user|>", "<|assistant|>"),
    *("<|dummy_id_0|>", "<|dummy_id_1|>"),
    END_OF_TURN,
    *(f"<|dummy_id_{number}|>" for number in range(3, 12)),
    "<|endofprompt|>",
    *(f"<|dummy_id_{number}|>" for number in range(12, 87)),
)


def convert(path: Path) -> Tokenizer:
    ranks = _read_ranks(path)
    letters = _byte_letters()

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(letters)

    # tiktoken joins whichever two neighbours form the lowest-ranked token, so every way of
    # cutting a token into two tokens is a merge, at that token's rank.
    merges = [
        (spell(token[:cut]), spell(token[cut:]))
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    vocabulary = {spell(token): rank for token, rank in ranks.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_SPLIT), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(
        [AddedToken(token, special=True, normalized=False) for token in _SPECIAL_TOKENS]
    )
    return tokenizer


def complete_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, with what the remote tokenizer class would add to them."""
    defaults = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "padding_side": "left"}
    return defaults | settings | {"tokenizer_class": "PreTrainedTokenizerFast"}


def _read_ranks(path: Path) -> dict[bytes, int]:
    remedy = "Download the file again; a Git LFS pointer is not enough."
    ranks = {}
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise BadInputError(
                f"{path}, line {number}: expected a base64 token and its rank. {remedy}"
            ) from None
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise BadInputError(f"{path} is incomplete: it lacks some bytes or ranks. {remedy}")
    return ranks


def _byte_letters() -> dict[int, int]:
    """GPT-2's spelling of bytes: printable ones as themselves, the others from U+0100 up."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {byte: 0x100 + index for index, byte in enumerate(unprintable)}

"""Compares an artifact's tokenizer and chat template with transformers'."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from transformers import AutoTokenizer

from onnxmill.engine.request import RequestError
from onnxmill.engine.tokenizer import Tokenizer
from onnxmill.parity.prompts import Prompt, shipped_prompts
from onnxmill.parity.reference import runs_remote_code

_AWKWARD_TEXTS = (
    "  leading spaces,   runs\tand a trailing one ",
    "line ends\r\n\r\n\n    and indents\n",
    "1234567 3.14159 1,000,000 0x7F",
    "WE'RE sure it's they'll've",
    "naïve café, cafe\u0301, ﬁne, Ａ１, 👩‍🔬",
)
_SYSTEM_CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi! \n"}]


def compare_tokenizers(
    artifact: Path, model: Path, prompts: list[Prompt], trust_remote_code: bool
) -> tuple[int, list[str]]:
    """How many texts and chats were compared, and a sentence on each kind of difference."""
    ours = Tokenizer(artifact)
    remote = runs_remote_code(model, trust_remote_code)
    theirs = AutoTokenizer.from_pretrained(model, trust_remote_code=remote)

    every = {prompt.name: prompt for prompt in (*shipped_prompts(), *prompts)}.values()
    specials = [f"one{token}two" for token in (theirs.bos_token, theirs.eos_token) if token]
    texts = [*_AWKWARD_TEXTS, *specials, *(prompt.text for prompt in every if prompt.text)]
    chats = [_SYSTEM_CHAT] + [
        [turn.model_dump(exclude_none=True) for turn in prompt.request.messages]
        for prompt in every
        if prompt.request.messages
    ]
    differences = {
        "texts get other token ids": [t for t in texts if ours.encode(t) != _encode(theirs, t)],
        "chats get other token ids": [
            chat[-1]["content"] for chat in chats if _our_chat(ours, chat) != _chat(theirs, chat)
        ],
        "tokens have another id": list(_moved_tokens(ours, theirs)),
    }
    return len(texts) + len(chats), [
        f"The tokenizer differs from transformers': {len(found)} {what}, such as {found[0][:60]!r}."
        for what, found in differences.items()
        if found
    ]


def _encode(tokenizer: Any, text: str) -> list[int]:
    """transformers' ids, less an appended EOS or a second BOS, which no prompt should have."""
    ids: list[int] = tokenizer.encode(text)
    bare: list[int] = tokenizer.encode(text, add_special_tokens=False)
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    if ids[-len(bare) - 1 :] == [*bare, eos]:
        ids = ids[:-1]
    return bare if bare[:1] == [bos] and ids == [bos, *bare] else ids


def _chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int] | None:
    """None if there is no template, or it refuses these messages."""
    if not tokenizer.chat_template:
        return None
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except TemplateError:
        return None
    return list(tokenizer.encode(text, add_special_tokens=False))


def _our_chat(tokenizer: Tokenizer, messages: list[dict[str, str]]) -> list[int] | None:
    try:
        return tokenizer.encode_chat(messages)
    except RequestError:
        return None


def _moved_tokens(ours: Tokenizer, theirs: Any) -> Iterator[str]:
    """Texts reach few of the tokens, so compare whole vocabularies where both spell them alike."""
    if getattr(theirs, "is_fast", False):
        vocabulary = tokenizers.Tokenizer.from_str(ours.to_json()).get_vocab()
        for token, token_id in sorted(theirs.get_vocab().items()):
            if vocabulary.get(token, token_id) != token_id:
                yield token

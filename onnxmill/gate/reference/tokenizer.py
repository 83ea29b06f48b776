"""Compares an artifact's tokenizer and chat template with transformers'."""

from collections.abc import Collection, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from jinja2 import TemplateError
from transformers import AutoTokenizer, PretrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from onnxmill.artifact import ModelSpec
from onnxmill.engine.request import RequestError
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.gate.prompts import GatePrompt, shipped_prompts
from onnxmill.gate.reference import runs_remote_code
from onnxmill.source.tokenizer_settings import processor_template

_AWKWARD_TEXTS = (
    "  leading spaces,   runs\tand a trailing one ",
    "line ends\r\n\r\n\n    and indents\n",
    "1234567 3.14159 1,000,000 0x7F",
    "WE'RE sure it's they'll've",
    "naïve café, cafe\u0301, ﬁne, Ａ１, 👩‍🔬",
)
_SYSTEM_CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi! \n"}]


class TokenizerComparison(NamedTuple):
    cases: int  # texts and chats
    faults: list[str]  # a sentence on each kind of difference
    warnings: list[str]


def compare_tokenizers(
    artifact: Path, model: Path, prompts: list[GatePrompt], trust_remote_code: bool
) -> TokenizerComparison:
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
    warnings = []
    if not remote and (saved := _overruled_file(model, theirs, texts)) is not None:
        warnings.append(
            f"transformers would load this model's tokenizer as {type(theirs).__name__}, which "
            "gives other ids than the model's own tokenizer files. The artifact follows the files."
        )
        theirs = saved
    theirs.chat_template = theirs.chat_template or processor_template(model)
    ends = {theirs.eos_token_id, *ModelSpec.read(artifact).eos_token_ids}
    differences = {
        "texts get other token ids": [
            text for text in texts if ours.encode(text) != _encode(theirs, text, ends)
        ],
        "chats get other token ids": [
            chat[-1]["content"] for chat in chats if not _same_chat(ours, theirs, chat)
        ],
        "tokens have another id": list(_moved_tokens(ours, theirs)),
    }
    faults = [
        f"The tokenizer differs from transformers': {len(found)} {what}, such as {found[0][:60]!r}."
        for what, found in differences.items()
        if found
    ]
    return TokenizerComparison(len(texts) + len(chats), faults, warnings)


def _overruled_file(model: Path, loaded: Any, texts: list[str]) -> Any:
    """The tokenizer as it was saved, if the class that transformers chose splits text its own way.

    transformers 5 picks a class by the model's type, and keeps only the file's vocabulary. The
    artifact has no say in this choice, so a damaged one differs from whichever is chosen.
    """
    if not getattr(loaded, "is_fast", False) or type(loaded) is PreTrainedTokenizerFast:
        return None
    if (model / "tokenizer.json").exists():
        saved = PreTrainedTokenizerFast.from_pretrained(model)
    else:
        saved = _named_sentencepiece(model)
    # A SentencePiece class is right to rebuild one of its own kind from the settings.
    if saved is None or (_is_sentencepiece(saved) and _is_sentencepiece(loaded)):
        return None
    ids = [one(texts, add_special_tokens=False).input_ids for one in (saved, loaded)]
    return saved if ids[0] != ids[1] else None


def _named_sentencepiece(model: Path) -> Any:
    """`tokenizer.model` in the class that the settings name, whatever the model's type."""
    if (model / "tokenizer.model").exists() and get_tokenizer_config(model).get("tokenizer_class"):
        untyped = PretrainedConfig()
        named = AutoTokenizer.from_pretrained(model, config=untyped, trust_remote_code=False)
        return named if _is_sentencepiece(named) else None
    return None


def _is_sentencepiece(tokenizer: Any) -> bool:
    fast = getattr(tokenizer, "is_fast", False)
    return bool(fast and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False))


def _encode(tokenizer: Any, text: str, ends: Collection[int]) -> list[int]:
    """transformers' ids, less an appended EOS or a second BOS, which no prompt should have."""
    ids: list[int] = tokenizer.encode(text)
    bare: list[int] = tokenizer.encode(text, add_special_tokens=False)
    bos = tokenizer.bos_token_id
    if len(ids) > len(bare) and ids[-len(bare) - 1 : -1] == bare and ids[-1] in ends:
        ids = ids[:-1]
    return bare if bare[:1] == [bos] and ids == [bos, *bare] else ids


def _same_chat(ours: Tokenizer, theirs: Any, messages: list[dict[str, str]]) -> bool:
    """A template may print the date, and transformers reads the clock for itself."""
    before, expected, after = datetime.now(), _chat(theirs, messages), datetime.now()
    return any(_our_chat(ours, messages, now) == expected for now in (before, after))


def _chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int] | None:
    """None if there is no template, or it refuses these messages."""
    if not tokenizer.chat_template:
        return None
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except TemplateError:
        return None
    return list(tokenizer.encode(text, add_special_tokens=False))


def _our_chat(
    tokenizer: Tokenizer, messages: list[dict[str, str]], now: datetime
) -> list[int] | None:
    try:
        # As transformers does, let a message spell special tokens.
        return tokenizer.encode_chat(messages, now, parse_special_tokens=True)
    except RequestError:
        return None


def _moved_tokens(ours: Tokenizer, theirs: Any) -> Iterator[str]:
    """Texts reach few of the tokens, so compare whole vocabularies where both spell them alike."""
    if getattr(theirs, "is_fast", False):
        vocabulary = tokenizers.Tokenizer.from_str(ours.to_json()).get_vocab()
        for token, token_id in sorted(theirs.get_vocab().items()):
            if vocabulary.get(token, token_id) != token_id:
                yield token

"""The end tokens around a prompt: one that a tokenizer appends, and one that closes a turn."""

import json
from collections.abc import Collection
from datetime import datetime
from typing import Any

from tokenizers import Tokenizer

from onnxmill.errors import BadInputError, RequestError
from onnxmill.source.chat_input import Chat
from onnxmill.source.chat_template import ChatTemplate, named_tokens

_ANSWER, _FOLLOW_UP = "Zanzibar", "Quito"
# A turn in channels is several messages. The token that closes one also closes the reasoning.
_CHANNEL = "<|channel|>"
_CHAT = (
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
)


def without_appended_end(tokenizer: Tokenizer, end_ids: Collection[int]) -> Tokenizer | None:
    """A copy that appends no EOS, if this one does. Training wants that; a prompt would be over."""
    encoding = tokenizer.encode("a")
    if not encoding.ids or encoding.sequence_ids[-1] is not None or encoding.ids[-1] not in end_ids:
        return None
    saved = json.loads(tokenizer.to_str())
    for step in saved["post_processor"].get("processors", [saved["post_processor"]]):
        if step["type"] == "TemplateProcessing":
            _drop_last_mark(step)
    return Tokenizer.from_str(json.dumps(saved))


def unnamed_turn_end(
    tokenizer: Tokenizer, settings: dict[str, Any], end_ids: Collection[int]
) -> int | None:
    """The token that closes an answer in the chat template, if no EOS comes before the next turn.

    The model was trained to write it, and knows nothing of what the files name.
    """
    between = _between_turns(settings)
    ids = tokenizer.encode(between, add_special_tokens=False).ids
    if set(ids) & set(end_ids):
        return None
    added = tokenizer.get_added_tokens_decoder()
    # Some vocabularies list runs of white space among their added tokens.
    marks = ((one, added[one].content.strip()) for one in ids if one in added)
    return next((one for one, mark in marks if mark and between.lstrip().startswith(mark)), None)


def _drop_last_mark(template: dict[str, Any]) -> None:
    """Every trace of it goes, since onnxruntime-genai appends whatever the template declares."""
    end = template["single"][-1].get("SpecialToken", {}).get("id")
    for form in ("single", "pair"):
        first, *rest = template[form]
        kept = [
            piece for piece in rest if "Sequence" in piece or piece["SpecialToken"]["id"] != end
        ]
        template[form] = [first, *kept]
    # Where the BOS is the same token, it is still in use.
    if template["single"][0].get("SpecialToken", {}).get("id") != end:
        template["special_tokens"].pop(end, None)


def _between_turns(settings: dict[str, Any]) -> str:
    try:
        template = ChatTemplate(settings.get("chat_template", ""), named_tokens(settings))
        text = template.render(Chat(_CHAT), datetime.now())
    except (BadInputError, RequestError):  # The gate judges the template itself.
        return ""
    before, _, after = text.partition(_ANSWER)
    between, found, _ = after.partition(_FOLLOW_UP)
    return between if found and _CHANNEL not in before else ""

"""A request's prompts as token ids, checked against one model's vocabulary and context."""

from datetime import datetime
from typing import NamedTuple

from onnxmill.artifact import ModelSpec
from onnxmill.engine.chat.call_grammar import call_grammar
from onnxmill.engine.chat.layout import Layout
from onnxmill.engine.label_tree import LabelTree
from onnxmill.engine.request import Request, RequestError
from onnxmill.engine.schemas.grammar import Composite
from onnxmill.engine.tokens.encoder import TooManyTokensError
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.engine.tool_fields import has_strict_tool


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    layout: Layout = Layout()
    # A JSON schema, or a grammar with tool calls. It binds from the answer's first token, or from
    # a call's if the request does not hold its answer.
    grammar: str | Composite | None = None
    labels: LabelTree | None = None  # With these, `max_tokens` bounds only the reasoning.


def encode_prompts(
    request: Request, tokenizer: Tokenizer, spec: ModelSpec, now: datetime | None = None
) -> list[EncodedPrompt]:
    """Finds all that this model cannot answer, and needs no weights.

    `now` is the time that a chat template sees.
    """
    for name in ("logit_bias", "stop_token_ids"):
        if named := getattr(request, name):
            _check_vocabulary(list(named), spec, name)
    param = "messages" if request.messages else "prompt"
    try:
        encoded, layout = tokenizer.encode_with_layout(request, now, spec)
        labels = LabelTree(request.labels, tokenizer, spec) if request.labels else None
    except TooManyTokensError:
        raise RequestError(
            f"The prompt has more tokens than the model's context of {spec.context_length:,}. "
            "Shorten it.",
            "context_length_exceeded",
            param,
        ) from None
    grammar: str | Composite | None = request.json_schema
    if request.tools and (request.holds_answer or has_strict_tool(request.tools)):
        grammar = call_grammar(request, layout, tokenizer.grammars(spec))
    prompts = []
    for tokens in encoded:
        max_tokens = request.max_tokens
        room = spec.context_length - len(tokens)
        if max_tokens is None:
            # A limit that the caller never asked for gives way to the context.
            max_tokens = max(1, min(request.default_max_tokens, room))
        if labels:
            check_prompt(tokens, labels.depth + 1, spec, param, "the labels")
            max_tokens = max(1, min(max_tokens, room - labels.depth))
        else:
            check_prompt(tokens, max_tokens, spec, param)
        prompts.append(EncodedPrompt(tokens, max_tokens, layout, grammar, labels))
    if grammar is not None:
        tokenizer.grammars(spec).check(grammar)
    return prompts


def check_prompt(
    tokens: list[int],
    max_tokens: int,
    spec: ModelSpec,
    param: str,
    remedy: str = "lower max_tokens",
) -> None:
    if not tokens:
        raise RequestError("The prompt has no tokens. Give it some text.", param=param)
    if len(tokens) + max_tokens > spec.context_length:
        raise RequestError(
            f"The prompt has {len(tokens):,} tokens and the answer may take {max_tokens:,}, but "
            f"the model's context is {spec.context_length:,}. Shorten the prompt or {remedy}.",
            "context_length_exceeded",
            param,
        )
    _check_vocabulary(tokens, spec, param)


def _check_vocabulary(tokens: list[int], spec: ModelSpec, param: str) -> None:
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < spec.vocab_size:
            raise RequestError(
                f"`{param}` has token id {token}, but this model's ids run from 0 to "
                f"{spec.vocab_size - 1}.",
                param=param,
            )

"""Keeps an answer inside a JSON schema, with llguidance."""

from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from onnxmill.artifact import ModelSpec
from onnxmill.engine.request import RequestError
from onnxmill.engine.tokenizer import Tokenizer


class Constraint:
    """One answer's place in its schema."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def allowed(self) -> NDArray[np.bool_]:
        """[vocab]. An end token is allowed only where the JSON is whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise _unenforceable(self._matcher.get_error())

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()


class Grammars:
    """One model's compiled schemas. The rows of a job tend to share a few."""

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self._tokenizer = tokenizer
        self._spec = spec
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def constraint(self, schema: str) -> Constraint:
        return Constraint(self._compiled(schema).deep_copy(), self._spec.vocab_size)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        size, end_tokens = self._spec.vocab_size, list(self._spec.eos_token_ids) or None
        return LLTokenizer(self._tokenizer.to_json(), size, end_tokens, LLTokenizer.json_slices())

    def _compile(self, schema: str) -> LLMatcher:
        try:
            grammar = LLMatcher.grammar_from_json_schema(
                schema,
                # With free whitespace, a small model can spend its whole answer on blanks.
                {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                overrides={"lenient": False},
            )
            limits = LLParserLimits(verbose_errors=False)
            return LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        except ValueError as error:
            raise _unenforceable(str(error)) from None


def _unenforceable(reason: str) -> RequestError:
    summary = " ".join(reason.split())[:300]
    return RequestError(
        f"The schema cannot be enforced ({summary}). Correct or simplify it.",
        "invalid_json_schema",
        "response_format",
    )

"""Keeps an answer inside a JSON schema, with llguidance."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from onnxmill.artifact import ModelSpec
from onnxmill.engine.request import RequestError
from onnxmill.engine.schemas.dead_ends import remove_dead_ends
from onnxmill.engine.schemas.narrowing import Narrowing
from onnxmill.engine.schemas.reading import Schema, UnenforceableError, objects_in
from onnxmill.engine.schemas.vocabulary import grammar_vocabulary

# llguidance reports some faults only once an answer has begun.
_TRIAL_TOKENS = 3
_TOO_COMPLEX = "it is too large or too deeply linked. Simplify it"
# A word of llguidance's, and what it means.
_REASONS = {
    "unsatisfiable": "no value can satisfy it. Look for bounds or types that contradict each other",
    "noextension": "an answer can reach a point where nothing may follow. Simplify it",
    "circular": "a `$ref` that leads back to itself has other rules beside it. Move them inside",
    "disjoint": "a key can match two of its `patternProperties`. Make them exclusive",
    "properties only": "it counts properties that are optional. Require them, or drop the count",
    "float range": "a number's `minimum` or `maximum` is too large to spell out. Remove it",
    **dict.fromkeys(
        ("too ", "fuel", "limit", "exceed", "max is", "unable to determine"), _TOO_COMPLEX
    ),
}


class Constraint:
    """One answer's place in its schema."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def allowed(self, stop_tokens: Sequence[int] = ()) -> NDArray[np.bool_]:
        """[vocab]. Where the JSON is whole, the end tokens and `stop_tokens` are allowed too."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _unenforceable(_in_our_words(self._matcher.get_error()))
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if stop_tokens and self._matcher.is_accepting():
            allowed[list(stop_tokens)] = True
        return allowed

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise _unenforceable(_in_our_words(self._matcher.get_error()))

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()


class Grammars:
    """One model's compiled schemas. The rows of a job tend to share a few."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, spec: ModelSpec) -> None:
        self._tokenizer = tokenizer
        self._spec = spec
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def check(self, schema: str) -> None:
        self._matcher(schema)

    def constraint(self, schema: str) -> Constraint:
        return Constraint(self._matcher(schema).deep_copy(), self._spec.vocab_size)

    def _matcher(self, schema: str) -> LLMatcher:
        if isinstance(compiled := self._compiled(schema), str):
            raise _unenforceable(compiled)
        return compiled

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return grammar_vocabulary(self._tokenizer, self._spec)

    def _compile(self, text: str) -> LLMatcher | str:
        """A matcher, or why there is none: the cache then holds refusals too."""
        schema = json.loads(text)
        try:
            remove_dead_ends(schema, self._is_answerable)
            if isinstance(matcher := self._tried(schema), str):
                matcher = self._tried_narrowed(schema)
            elif _leaves_a_tag_optional(schema):
                with suppress(UnenforceableError):
                    tagged = self._tried_narrowed(schema)
                    matcher = matcher if isinstance(tagged, str) else tagged
        except UnenforceableError as error:
            return str(error)
        except RecursionError:
            return _TOO_COMPLEX
        except (AttributeError, TypeError, ValueError, OverflowError):
            return "a keyword has a value of the wrong kind. Check it against JSON Schema 2020-12"
        return _in_our_words(matcher) if isinstance(matcher, str) else matcher

    def _tried_narrowed(self, schema: Schema) -> LLMatcher | str:
        narrowed = Narrowing(schema, self._is_answerable).narrowed()
        remove_dead_ends(narrowed, self._is_answerable)
        return self._tried(narrowed)

    def _is_answerable(self, schema: Schema) -> bool:
        return not isinstance(self._tried(schema), str)

    def _tried(self, schema: Schema) -> LLMatcher | str:
        """A matcher that can begin an answer, or llguidance's error."""
        grammar = LLMatcher.grammar_from_json_schema(
            json.dumps(schema),
            # With free whitespace, a small model can spend its whole answer on blanks.
            {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            overrides={"lenient": False},
        )
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        trial = matcher.deep_copy()
        for _ in range(_TRIAL_TOKENS):
            if not trial.is_stopped():
                bits = np.frombuffer(trial.compute_bitmask(), np.uint8)
                if not trial.is_error():
                    trial.consume_token(int(np.unpackbits(bits, bitorder="little").argmax()))
        return trial.get_error() or matcher


def _leaves_a_tag_optional(schema: Schema) -> bool:
    """pydantic needs a discriminated union's tag, even where it writes a default for it."""
    nodes = list(objects_in(schema))
    notes = [node.get("discriminator") for node in nodes if "oneOf" in node]
    tags = [str(note.get("propertyName")) for note in notes if isinstance(note, dict)]
    models = [node for node in nodes if node.get("type") == "object"]
    return any(
        tag in model.get("properties", ()) and tag not in model.get("required", ())
        for tag in tags
        for model in models
    )


def _in_our_words(error: str) -> str:
    if reason := next((_REASONS[word] for word in _REASONS if word in error.lower()), None):
        return reason
    return f"it is not valid JSON Schema ({error.splitlines()[0][:200]}). Correct it"


def _unenforceable(reason: str) -> RequestError:
    message = f"The schema cannot be enforced: {reason}."
    return RequestError(message, "invalid_json_schema", "response_format")

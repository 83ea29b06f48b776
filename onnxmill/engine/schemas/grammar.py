"""Keeps an answer inside a JSON schema, with llguidance."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from onnxmill.engine.request import RequestError
from onnxmill.engine.schemas.dead_ends import remove_dead_ends
from onnxmill.engine.schemas.narrowing import Narrowing
from onnxmill.engine.schemas.reading import Schema, UnenforceableError, objects_in
from onnxmill.engine.schemas.vocabulary import grammar_vocabulary

# llguidance reports some faults only once an answer has begun.
_TRIAL_TOKENS = 3
# With free whitespace, a small model can spend its whole answer on blanks.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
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


class Composite(NamedTuple):
    """A Lark grammar around schemas. Its rules `json_0`, `json_1` and so on stand for them."""

    lark: str
    # Each is its function's name, or "" for the answer's, and the schema.
    schemas: tuple[tuple[str, str], ...]


class _Compiled(NamedTuple):
    matcher: LLMatcher
    schema: Schema  # as it had to be rewritten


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

    def begins_with(self, tokens: list[int]) -> bool:
        """Advances, as far as the grammar allows these tokens."""
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()


class Grammars:
    """One model's compiled schemas. The rows of a job tend to share a few."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_ids: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._compiled = lru_cache(maxsize=32)(self._compile)
        self._composed = lru_cache(maxsize=32)(self._compose)

    def check(self, grammar: str | Composite) -> None:
        self._matcher(grammar)

    def constraint(self, grammar: str | Composite) -> Constraint:
        return Constraint(self._matcher(grammar).deep_copy(), self._vocab_size)

    def token_term(self, spelling: str) -> str | None:
        """How a Lark grammar names the added token that is spelled so, if there is one."""
        id = self._added.get(spelling)
        return None if id is None else f"<[{id}]>"

    def _matcher(self, grammar: str | Composite) -> LLMatcher:
        if isinstance(grammar, Composite):
            return self._composed(grammar)
        return self._enforceable(grammar).matcher

    def _enforceable(self, schema: str, function: str = "") -> _Compiled:
        if isinstance(compiled := self._compiled(schema), str):
            raise _unenforceable(compiled, function)
        return compiled

    def _compose(self, grammar: Composite) -> LLMatcher:
        rules = [grammar.lark]
        for number, (function, text) in enumerate(grammar.schemas):
            schema = self._enforceable(text, function).schema | {"x-guidance": _SPACING}
            rules.append(f"json_{number}: %json {json.dumps(schema)}")
        if isinstance(matcher := self._begun(LLMatcher.grammar_from_lark("\n".join(rules))), str):
            raise _unenforceable(_in_our_words(matcher), "these tools")
        return matcher

    @cached_property
    def _added(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: id for id, token in added.items() if id < self._vocab_size}

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return grammar_vocabulary(self._tokenizer, self._vocab_size, self._eos_ids)

    def _compile(self, text: str) -> _Compiled | str:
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

    def _tried_narrowed(self, schema: Schema) -> _Compiled | str:
        narrowed = Narrowing(schema, self._is_answerable).narrowed()
        remove_dead_ends(narrowed, self._is_answerable)
        return self._tried(narrowed)

    def _is_answerable(self, schema: Schema) -> bool:
        return not isinstance(self._tried(schema), str)

    def _tried(self, schema: Schema) -> _Compiled | str:
        text = json.dumps(schema)
        grammar = LLMatcher.grammar_from_json_schema(text, _SPACING, overrides={"lenient": False})
        matcher = self._begun(grammar)
        return matcher if isinstance(matcher, str) else _Compiled(matcher, schema)

    def _begun(self, grammar: str) -> LLMatcher | str:
        """A matcher that can begin an answer, or llguidance's error."""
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


def _unenforceable(reason: str, function: str = "") -> RequestError:
    whose, param = (f" of {function}", "tools") if function else ("", "response_format")
    message = f"The schema{whose} cannot be enforced: {reason}."
    return RequestError(message, "invalid_json_schema", param)

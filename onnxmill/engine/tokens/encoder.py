"""Text to tokens, with two things that the tokenizers library lacks: giving up early on a text
that is too long, and reading chosen added tokens as ordinary text."""

import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, Encoding

_PIECE = 16_384  # characters
# A cut changes only the tokens beside it, and adds far fewer than this.
_TOKENS_PER_CUT = 32
# Up to here, encoding is too quick for other threads to notice.
_BRIEF_TEXT = 4 * _PIECE


class TooManyTokensError(Exception):
    """A text certainly has more tokens than were allowed."""


class Span(NamedTuple):
    token: int
    start: int
    end: int


class Encoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder().values()
        before = "|".join(re.escape(token.content) for token in added if token.lstrip)
        after = "|".join(re.escape(token.content) for token in added if token.rstrip)
        # Such tokens take in any amount of whitespace, which a cut would leave to be counted.
        self._strips = [
            *([re.compile(rf"(?<!\s)\s++({before})")] if before else []),
            *([re.compile(rf"({after})\s+")] if after else []),
        ]

    def encode(self, text: str, add_special_tokens: bool, most: int | None = None) -> Encoding:
        """Costs little more than `most` tokens do. A text that is only just over is encoded."""
        if most is not None and len(text) > _PIECE:
            self._refuse_over(most, text)
        if len(text) <= _BRIEF_TEXT:
            return self._backend.encode(text, add_special_tokens=add_special_tokens)
        # Unlike `encode`, this lets other threads run.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _refuse_over(self, most: int, text: str) -> None:
        for pattern in self._strips:
            text = pattern.sub(r"\1", text)
        at_least = 0
        for start in range(0, len(text), _PIECE):
            piece = self._backend.encode(text[start : start + _PIECE], add_special_tokens=False)
            at_least += max(len(piece) - _TOKENS_PER_CUT, 0)
            if at_least > most:
                raise TooManyTokensError


class LiteralEncoder:
    """Reads the `literal` tokens as text, except at the places that it is given.

    It knows them only under names that no text can guess, and writes those at these places. The
    text is still encoded in one piece, so the spaces around each token fare as they usually do.
    """

    def __init__(self, backend: tokenizers.Tokenizer, literal: Collection[int]) -> None:
        self._added = backend.get_added_tokens_decoder()
        self._aliases = {id: f"<{uuid.uuid4().hex}>" for id in literal}
        self._model = backend.model
        twin = tokenizers.Tokenizer(self._model)  # They share the vocabulary.
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(backend, part) is not None:
                setattr(twin, part, getattr(backend, part))
        names = {id: self._aliases.get(id, token.content) for id, token in self._added.items()}
        twin.add_tokens([_renamed(self._added[id], name) for id, name in names.items()])
        self._real_ids = {twin.token_to_id(name): id for id, name in names.items()}
        self._encoder = Encoder(twin)

    def encode(
        self, text: str, kept: Iterable[Span], add_special_tokens: bool, most: int | None
    ) -> list[int]:
        encoding = self._encoder.encode(self._aliased(text, kept), add_special_tokens, most)
        ids: list[int] = []
        for id, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
            ids += [id] if sequence is None else self._as_real(id)  # None is an added BOS.
        return ids

    def _aliased(self, text: str, kept: Iterable[Span]) -> str:
        pieces, done = [], 0
        for token, start, end in kept:
            # A span includes the whitespace that its token strips.
            spelling = self._added[token].content
            if (found := text.find(spelling, max(start, done), end)) >= 0:
                pieces += [text[done:found], self._aliases[token]]
                done = found + len(spelling)
        return "".join(pieces) + text[done:]

    def _as_real(self, id: int) -> Iterator[int]:
        if id in self._real_ids or id not in self._aliases:
            yield self._real_ids.get(id, id)
        else:  # The vocabulary's own merges lead to this token too.
            for character in self._model.id_to_token(id):
                yield from (token.id for token in self._model.tokenize(character))


def _renamed(token: AddedToken, name: str) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return AddedToken(name, **{flag: getattr(token, flag) for flag in flags})

"""The tokens that a chat template writes. Only it may: a message that spells one holds text."""

from collections.abc import Callable, Iterable

import tokenizers

from onnxmill.engine.request import RequestError
from onnxmill.engine.tokens.encoder import Span
from onnxmill.source.chat_disguise import Disguise
from onnxmill.source.chat_template import ChatTemplate


class Markers:
    def __init__(
        self, backend: tokenizers.Tokenizer, template: ChatTemplate, ends: Iterable[str]
    ) -> None:
        """`ends` are the BOS and the EOS, which count whether or not the template has them."""
        written = "\0".join([*template.own_texts(), *ends])
        # Gemma's line breaks are added tokens.
        markers = {
            id: token
            for id, token in backend.get_added_tokens_decoder().items()
            if token.content.strip() and token.content in written
        }
        self.ids = frozenset(markers)
        self._spellings = [token.content.strip() for token in markers.values()]
        self._joined = "\0".join(self._spellings)
        self._edges = {spelling[at] for spelling in self._spellings for at in (0, -1)}
        normalized = any(token.normalized for token in markers.values())
        self._normalizer = backend.normalizer if normalized else None

    def forged(
        self,
        encoding: tokenizers.Encoding,
        text: str,
        said: list[str],
        render: Callable[[Disguise], str],
    ) -> set[Span]:
        """The markers in the rendered and encoded `text` that what was `said` had a part in."""
        suspects = {one for value in said for one in self._suspects(value) if not one.isspace()}
        found = spans(encoding, self.ids) if suspects else []
        if not found:
            return set()
        shadow = render(Disguise(suspects, set(text).union(*said)))
        if len(shadow) == len(text):
            return {s for s in found if shadow[s.start : s.end] != text[s.start : s.end]}
        if len(found) == sum(map(shadow.count, self._spellings)) and all(
            text.count(spelling) == shadow.count(spelling) for spelling in self._spellings
        ):
            return set()
        raise RequestError(
            "A message spells one of the chat template's own tokens, and this template rewrites "
            "messages so that it cannot be kept as text. Remove it, or set `parse_special_tokens`.",
            "chat_template_error",
            "messages",
        )

    def _suspects(self, text: str) -> set[str]:
        """A text that has a part in a marker gives it an end, or else lies wholly inside it."""
        if text.strip() in self._joined:
            return set(text)
        if self._normalizer is None:
            return {edge for edge in self._edges if edge in text}
        normalize = self._normalizer.normalize_str
        return {one for one in set(text) if self._edges.intersection(one + normalize(one))}


def spans(encoding: tokenizers.Encoding, ids: frozenset[int]) -> list[Span]:
    tokens = zip(encoding.ids, encoding.offsets, strict=True)
    return [Span(id, *offsets) for id, offsets in tokens if id in ids]

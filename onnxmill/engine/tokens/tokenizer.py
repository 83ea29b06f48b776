"""Text to token ids and back, from an artifact's tokenizer files and without transformers."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from onnxmill.artifact import ModelSpec
from onnxmill.engine.chat.dialect import Dialect
from onnxmill.engine.chat.layout import Layout
from onnxmill.engine.request import Request
from onnxmill.engine.schemas.grammar import Grammars
from onnxmill.engine.tokens.encoder import Encoder, LiteralEncoder
from onnxmill.engine.tokens.markers import Markers, spans
from onnxmill.errors import BadInputError
from onnxmill.source.chat_disguise import Disguise
from onnxmill.source.chat_input import Chat
from onnxmill.source.chat_template import ChatTemplate, named_tokens

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            self._config = dict(json.loads((folder / "tokenizer_config.json").read_bytes()))
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise BadInputError(
                f"The tokenizer in {folder} cannot be read ({error}). Pull the model again."
            ) from None
        # A file saved during training can ask for both, and would silently cut prompts.
        self._backend.no_truncation()
        self._backend.no_padding()

        added = self._backend.get_added_tokens_decoder()
        self.special_texts = {id: token.content for id, token in added.items() if token.special}
        self.special_ids = frozenset(self.special_texts)
        self._named_tokens = named_tokens(self._config)
        self._bos = self._backend.token_to_id(self._named_tokens.get("bos_token", ""))
        self._decoder = repr(self._backend.decoder)
        self.token_bytes = cache(self._token_bytes)
        self._grammars = cache(partial(Grammars, self._backend))
        self._encoder = Encoder(self._backend)
        self._literal_encoder = cache(partial(LiteralEncoder, self._backend))
        self._added_from = cache(lambda least: frozenset(id for id in added if id >= least))

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        source = self._config.get("chat_template")
        return ChatTemplate(source, self._named_tokens) if source else None

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect.of(self.chat_template)

    @cached_property
    def _markers(self) -> Markers:
        assert self.chat_template is not None
        ends = (self._named_tokens.get(name, "") for name in ("bos_token", "eos_token"))
        return Markers(self._backend, self.chat_template, ends)

    def grammars(self, spec: ModelSpec) -> Grammars:
        return self._grammars(spec.vocab_size, spec.eos_token_ids)

    def encode(
        self, text: str, add_special_tokens: bool = True, spec: ModelSpec | None = None
    ) -> list[int]:
        """Raw text as token ids. A text that spells out its BOS does not get a second one.

        With a `spec`, an added token that the model lacks is read as text, and a text far beyond
        its context raises `TooManyTokensError`.
        """
        most, lacking = self._bounds(spec)
        encoding = self._encoder.encode(text, add_special_tokens, most)
        ids: list[int] = encoding.ids
        if not lacking.isdisjoint(ids):
            ids = self._literal_encoder(lacking).encode(text, (), add_special_tokens, most)
        if ids[:2] == [self._bos] * 2 and encoding.sequence_ids[0] is None:
            return ids[1:]
        return ids

    def _bounds(self, spec: ModelSpec | None) -> tuple[int | None, frozenset[int]]:
        """The most tokens that a prompt can have, and the added tokens with no embedding."""
        if spec is None:
            return None, frozenset()
        return spec.context_length, self._added_from(spec.vocab_size)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], now: datetime | None = None
    ) -> str:
        return self._dialect.template.render(Chat(messages), now or datetime.now())

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        now: datetime | None = None,
        spec: ModelSpec | None = None,
        parse_special_tokens: bool = False,
    ) -> list[int]:
        """With `parse_special_tokens`, a message can spell the template's own tokens."""
        chat = Chat(messages)
        render = partial(self._dialect.template.render, chat, now or datetime.now())
        return self._encode_rendered(render(), chat, render, spec, parse_special_tokens)

    def _encode_rendered(
        self,
        text: str,
        chat: Chat,
        render: Callable[[Disguise], str],
        spec: ModelSpec | None,
        trusted: bool,
    ) -> list[int]:
        most, lacking = self._bounds(spec)
        # The template writes the BOS itself, if the model wants one.
        encoding = self._encoder.encode(text, False, most)
        markers = self._markers
        forged = set() if trusted else markers.forged(encoding, text, chat.texts(), render)
        ids: list[int] = encoding.ids
        if not forged and lacking.isdisjoint(ids):
            return ids
        kept = [span for span in spans(encoding, markers.ids) if span not in forged]
        return self._literal_encoder(markers.ids | lacking).encode(text, kept, False, most)

    def is_templated(self, request: Request) -> bool:
        """Whether the answer is a new turn, as opposed to the continuation of raw text."""
        may_be_raw = self.chat_template is None and not request.needs_template
        return bool(request.messages) and not may_be_raw

    def encode_request(
        self, request: Request, now: datetime | None = None, spec: ModelSpec | None = None
    ) -> list[list[int]]:
        """The token ids of each of the request's prompts."""
        return self.encode_with_layout(request, now, spec)[0]

    def encode_with_layout(
        self, request: Request, now: datetime | None, spec: ModelSpec | None
    ) -> tuple[list[list[int]], Layout]:
        if self.is_templated(request):
            now = now or datetime.now()
            chat, text, layout = self._dialect.prompt(request, now)
            render = partial(self._dialect.render, chat, now)
            ids = self._encode_rendered(text, chat, render, spec, request.parse_special_tokens)
            return [ids], layout
        prompts = request.prompts or (request.messages[0].content,)
        encoded = [self.encode(p, spec=spec) if isinstance(p, str) else list(p) for p in prompts]
        return encoded, Layout()

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def opening_bytes(self, token: int) -> bytes:
        """What a token spells at the start of a text, where SentencePiece drops its space."""
        spelled = self.token_bytes(token)
        dropped = spelled.startswith(b" ") and self.decode([token]).encode() == spelled[1:]
        return spelled[1:] if dropped else spelled

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def _token_bytes(self, token: int) -> bytes:
        """What a token spells in the middle of a text. It may be part of a character."""
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:  # Embedding tables are often padded past the vocabulary.
            return b""
        if "ByteLevel" in self._decoder and _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if "ByteFallback" in self._decoder and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        once, twice = self.decode([token], False), self.decode([token, token], False)
        return twice[len(once) :].encode()

"""One choice while it is written: it takes logits, picks tokens and knows when it is done."""

from functools import cached_property
from itertools import islice

from onnxmill.artifact import ModelSpec
from onnxmill.engine.completion import Choice, FinishReason, Logprob
from onnxmill.engine.prompt import EncodedPrompt
from onnxmill.engine.request import Request
from onnxmill.engine.row import Row
from onnxmill.engine.runners.interface import Logits
from onnxmill.engine.sampling import Sampler, log_probabilities
from onnxmill.engine.schemas.grammar import Constraint
from onnxmill.engine.tokens.text import GrowingText
from onnxmill.engine.tokens.tokenizer import Tokenizer


class ChoiceWriter:
    def __init__(
        self,
        request: Request,
        prompt: EncodedPrompt,
        index: int,
        tokenizer: Tokenizer,
        spec: ModelSpec,
    ) -> None:
        self._request = request
        self._prompt = prompt.tokens
        self.index = index
        self._tokenizer = tokenizer
        self._spec = spec
        scores_prompt = request.echo and request.logprobs is not None
        first_scored = 0 if scores_prompt else None
        self.row = Row(prompt.tokens, prompt.max_tokens, first_scored, takes_drafts=True)
        self.finish_reason: FinishReason | None = None

        self._text = GrowingText(request.stop)
        self._spelled = len(prompt.tokens)  # Earlier tokens are the prompt, or in the text already.
        self._offsets: dict[int, int] = {}  # By token position: where it starts in the text.
        # By token position: the token, its log-probability and the likeliest alternatives.
        self._scores: dict[int, tuple[int, float, tuple[Logprob, ...]]] = {}
        if scores_prompt:  # Nothing predicts the first token, so it counts as certain.
            self._scores[0] = (prompt.tokens[0], 0.0, ())

    # These two are made at the first token, so that a waiting answer costs next to nothing.
    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._request, self._prompt, self.index % self._request.n)

    @cached_property
    def _constraint(self) -> Constraint | None:
        schema = self._request.json_schema
        return None if schema is None else self._tokenizer.grammars(self._spec).constraint(schema)

    def take(self, position: int, logits: Logits, best: int) -> None:
        """Use the logits, [vocab], that follow token `position`. `best` is their argmax."""
        tokens = self.row.tokens
        if position == len(tokens) - 1:
            if self.row.max_tokens == 0:
                self.finish_reason = "length"
                return
            constraint = self._constraint
            allowed = constraint.allowed(self._request.stop_token_ids) if constraint else None
            self.append(self._sampler.choose(logits, best, allowed))
        if (top := self._request.logprobs) is not None:
            self._score(position + 1, logits, top)

    def _score(self, position: int, logits: Logits, top: int) -> None:
        """Spells the alternatives at once: doing all at the end would hold up the whole batch."""
        (token, logprob), *rivals = log_probabilities(logits, self.row.tokens[position], top)
        spelled = tuple(Logprob(id, self._bytes(id, position), value) for id, value in rivals)
        self._scores[position] = (token, logprob, spelled)

    def visible_text(self) -> str:
        """The text so far that no later token can take back."""
        self._spell()
        return self._echo + (self._text.text if self.finish_reason else self._text.settled())

    def choice(self) -> Choice:
        assert self.finish_reason is not None
        text, generated = self.visible_text(), self.row.tokens[len(self._prompt) :]
        return Choice(self.index, text, generated, self.finish_reason, self.visible_logprobs())

    def append(self, token: int) -> None:
        constraint = self._constraint
        self.row.tokens.append(token)
        if token in self.end_tokens:
            self.finish_reason = "stop"
            return
        if len(self.row.tokens) - len(self._prompt) == self.row.max_tokens:
            self.finish_reason = "length"
        if constraint:
            constraint.advance(token)
            if constraint.complete:
                self.finish_reason = "stop"
        if self._request.stop:  # Nothing else needs the text before the end.
            self._spell()
            if self._text.stopped:
                self.finish_reason = "stop"

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Each ends the answer, and is no part of its text."""
        own = () if self._request.ignore_eos else self._spec.eos_token_ids
        return frozenset((*own, *self._request.stop_token_ids))

    def _spell(self) -> None:
        """Bring the text up to date with the tokens."""
        for position, token in enumerate(self.row.tokens[self._spelled :], self._spelled):
            if token not in self.end_tokens:
                self._offsets[position] = len(self._echo) + len(self._text.text)
                self._text.extend(self.spelling(token, position), hidden=self._is_skipped(token))
        self._spelled = len(self.row.tokens)
        if self.finish_reason:
            self._text.extend(b"", final=True)

    def spelling(self, token: int, position: int) -> bytes:
        """What stop strings see of a generated token. A skipped one counts if they name it."""
        if self._is_skipped(token):
            text = self._tokenizer.special_texts[token]
            return text.encode() if any(text in stop for stop in self._request.stop) else b""
        return self._bytes(token, position)

    def _is_skipped(self, token: int) -> bool:
        return self._request.skip_special_tokens and token in self._tokenizer.special_ids

    def _bytes(self, token: int, position: int) -> bytes:
        if position == self._opening:
            return self._tokenizer.opening_bytes(token)
        return self._tokenizer.token_bytes(token)

    @cached_property
    def _opening(self) -> int:
        """The position where a text begins: a chat's answer, or else the prompt itself."""
        tokenizer = self._tokenizer
        if tokenizer.is_templated(self._request):
            return len(self._prompt)
        plain = (i for i, token in enumerate(self._prompt) if token not in tokenizer.special_ids)
        return next(plain, len(self._prompt))

    @cached_property
    def _echo(self) -> str:
        """The prompt as it was given, if the request wants it back."""
        if not self._request.echo:
            return ""
        given = self._request.prompts[self.index // self._request.n]
        spelled = GrowingText()
        for position, token in enumerate(self._prompt):
            self._offsets[position] = len(spelled.text)
            piece = self._bytes(token, position)
            # A BOS that the tokenizer added takes no room in the text.
            if position or not isinstance(given, str) or given.encode().startswith(piece):
                spelled.extend(piece, final=position == len(self._prompt) - 1)
        return given if isinstance(given, str) else spelled.text

    def visible_logprobs(self, skip: int = 0) -> list[Logprob] | None:
        """An entry for each token of the visible text, so none for the end token or a stop
        string, less the first `skip`. None if the request wants none."""
        if self._request.logprobs is None:
            return None
        length = len(self.visible_text())
        whole = self.finish_reason is not None and not self._text.stopped
        entries = []
        for position, (token, logprob, top) in islice(self._scores.items(), skip, None):
            offset = self._offsets.get(position)
            if offset is not None and (whole or offset < length):
                entries.append(Logprob(token, self._bytes(token, position), logprob, top, offset))
        return entries

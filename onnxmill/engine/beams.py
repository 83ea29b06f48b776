"""Beam search as transformers does it by default: `length_penalty=1`, `early_stopping=False`.

This file only ranks continuations. `beam_rows` gets their logits from the scheduler.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from onnxmill.engine.choice_writer import ChoiceWriter
from onnxmill.engine.prompt import EncodedPrompt
from onnxmill.engine.request import Request
from onnxmill.engine.runners.interface import Logits

# The tokens that follow the prompt.
Continuation: TypeAlias = tuple[int, ...]


class _Beam(NamedTuple):
    cost: float  # minus the sum of its tokens' log-probabilities
    tokens: Continuation
    text: bytes  # kept only to find stop strings

    @property
    def mean_cost(self) -> float:
        return self.cost / len(self.tokens)


class BeamSearch:
    """Goes in rounds, each of which needs the logits of all `pending` beams, in any order.

    When none is pending, the best continuations have been written into `writers`.
    """

    def __init__(
        self, request: Request, prompt: EncodedPrompt, writers: list[ChoiceWriter]
    ) -> None:
        self._request = request
        self._prompt = prompt
        self._writers = writers
        self._end_tokens = writers[0].end_tokens
        self._stops = [stop.encode() for stop in request.stop]
        # Enough that `num_beams` go on, even if every beam's best tokens are the end tokens.
        self._considered = max(2, 1 + len(self._end_tokens)) * request.num_beams
        self._candidates: list[tuple[float, int, _Beam]] = []  # (cost, next token, its beam)
        self._finished: list[_Beam] = []
        self.pending: dict[Continuation, _Beam] = {(): _Beam(0.0, (), b"")}

    def take(self, tokens: Continuation, logits: Logits) -> None:
        """Use the logits, [vocab], that follow a pending beam."""
        beam = self.pending.pop(tokens)
        costs = beam.cost - self._log_probabilities(tokens, logits)
        count = min(self._considered, len(costs))
        best = np.argpartition(costs, count - 1)[:count].tolist()
        self._candidates += [(float(costs[token]), token, beam) for token in best]
        if not self.pending:
            self._end_round()

    def _log_probabilities(self, tokens: Continuation, logits: Logits) -> Logits:
        """Unlike its sampling, transformers' beam search adjusts these and not the logits."""
        bias, penalty = self._request.logit_bias, self._request.repetition_penalty
        with np.errstate(over="ignore"):  # A masked token's logit is the lowest float.
            scores: Logits = logits - logits.max()
            scores -= np.log(np.exp(scores).sum())
            scores[list(bias)] += list(bias.values())
            if penalty != 1:
                seen = list({*self._prompt.tokens, *tokens})
                scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        return scores

    def _end_round(self) -> None:
        width = self._request.num_beams
        ranked, self._candidates = sorted(self._candidates)[: self._considered], []
        running = []
        for rank, candidate in enumerate(ranked):
            beam = self._extended(*candidate)
            if not self._is_complete(beam):
                running.append(beam)
            elif rank < width:
                self._finished.append(beam)
        self._finished = sorted(self._finished, key=lambda beam: beam.mean_cost)[:width]

        if running and (
            len(self._finished) < width or running[0].mean_cost < self._finished[-1].mean_cost
        ):
            self.pending = {beam.tokens: beam for beam in running[:width]}
            return
        for writer, beam in zip(self._writers, self._finished, strict=False):
            for token in beam.tokens:
                writer.append(token)

    def _extended(self, cost: float, token: int, beam: _Beam) -> _Beam:
        position = len(self._prompt.tokens) + len(beam.tokens)
        spelled = self._writers[0].spelling(token, position) if self._stops else b""
        return _Beam(cost, (*beam.tokens, token), beam.text + spelled)

    def _is_complete(self, beam: _Beam) -> bool:
        return (
            beam.tokens[-1] in self._end_tokens
            or len(beam.tokens) == self._prompt.max_tokens
            or any(stop in beam.text for stop in self._stops)
        )

"""Scores each of a request's labels as the whole answer, and answers with the likeliest."""

import numpy as np

from onnxmill.engine.beams import Continuation
from onnxmill.engine.choice_writer import ChoiceWriter
from onnxmill.engine.label_tree import LabelTree
from onnxmill.engine.runners.interface import Logits


class LabelSearch:
    """Each of `pending` needs the logits that follow it. A model that reasons does so first."""

    def __init__(self, tree: LabelTree, writer: ChoiceWriter) -> None:
        self._tree = tree
        self._writer = writer
        self.pending: set[Continuation] = {()}
        self.most_tokens = tree.depth + (0 if writer.at_answer else writer.row.max_tokens)
        self.reasoning: Continuation = ()
        # Log-probabilities by path in the tree: of its tokens, and of the turn ending after them.
        self._reached: dict[Continuation, float] = {(): 0.0}
        self._ended: dict[Continuation, float] = {}
        self._ends = sorted(writer.end_tokens)
        self.is_scoring = writer.at_answer

    def take(self, held: Continuation, logits: Logits) -> None:
        self.pending.remove(held)
        if not self.is_scoring:
            self._reason(logits)
            return
        path = held[len(self.reasoning) :]
        base = self._reached[path] - _log_sum_exp(logits)
        for token in self._tree.children[path]:
            self._reached[*path, token] = base + float(logits[token])
            self.pending.add((*held, token))
        ends = self._ends
        self._ended[path] = base + _log_sum_exp(logits[ends]) if ends else self._reached[path]
        if not self.pending:
            self._answer()

    def _answer(self) -> None:
        paths = self._tree.paths
        scores = np.array([self._ended[path] for path in paths.values()])
        shares = np.exp(scores - _log_sum_exp(scores)).tolist()
        probabilities = dict(zip(paths, shares, strict=True))
        label = max(probabilities, key=probabilities.__getitem__)
        self._writer.answer_with(label, (*paths[label], *self._ends[:1]), probabilities)

    def _reason(self, logits: Logits) -> None:
        writer, tokens = self._writer, self._writer.row.tokens
        writer.take(len(tokens) - 1, logits, int(logits.argmax()))
        self.reasoning += (tokens[-1],)
        self.is_scoring = writer.at_answer
        if self.is_scoring:  # `max_tokens` may have ended with the reasoning.
            writer.finish_reason = None
        if not writer.finish_reason:
            self.pending.add(self.reasoning)


def _log_sum_exp(values: Logits) -> float:
    most = values.max()
    return float(most) + float(np.log(np.exp(values - most).sum()))

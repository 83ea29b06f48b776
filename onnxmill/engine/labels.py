"""Scores each of a request's labels as the whole answer, and answers with the likeliest.

The labels form a tree of tokens, so a start that several share is computed once.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxmill.artifact import ModelSpec
from onnxmill.engine.beams import Continuation
from onnxmill.engine.choice_writer import ChoiceWriter
from onnxmill.engine.completion import Choice
from onnxmill.engine.prompt import EncodedPrompt, check_prompt
from onnxmill.engine.runners.interface import Logits
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import brief, invalid


class LabelTree:
    def __init__(self, labels: Sequence[str], tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self._spec = spec
        self.paths = {label: tuple(tokenizer.encode(label, False, spec)) for label in labels}
        self.depth = max(map(len, self.paths.values()))
        self.children: defaultdict[Continuation, set[int]] = defaultdict(set)
        for label, path in self.paths.items():
            if not path or not tokenizer.special_ids.isdisjoint(path):
                raise invalid("labels", f"has {brief(label)}, which is no text to this model")
            for length, token in enumerate(path):
                self.children[path[:length]].add(token)

    def with_room(self, prompt: EncodedPrompt) -> EncodedPrompt:
        """`max_tokens` bounds only the reasoning, and must leave the longest label its room."""
        check_prompt(prompt.tokens, self.depth + 1, self._spec, "labels")
        room = self._spec.context_length - len(prompt.tokens) - self.depth
        return prompt._replace(max_tokens=min(max(prompt.max_tokens, 1), room))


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
        self._probabilities: dict[str, float] = {}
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

    def choice(self) -> Choice:
        """One that was cut off while it reasoned has no label."""
        choice, shares = self._writer.choice(), self._probabilities
        return replace(choice, text=_likeliest(shares), probabilities=shares) if shares else choice

    def _answer(self) -> None:
        paths = self._tree.paths
        scores = np.array([self._ended[path] for path in paths.values()])
        shares = np.exp(scores - _log_sum_exp(scores)).tolist()
        self._probabilities = dict(zip(paths, shares, strict=True))
        self._writer.finish_reason = None  # `max_tokens` may have ended with the reasoning.
        for token in (*paths[_likeliest(self._probabilities)], *self._ends[:1]):
            self._writer.append(token)
        self._writer.finish_reason = "stop"

    def _reason(self, logits: Logits) -> None:
        writer, tokens = self._writer, self._writer.row.tokens
        writer.take(len(tokens) - 1, logits, int(logits.argmax()))
        self.reasoning += (tokens[-1],)
        self.is_scoring = writer.at_answer
        if self.is_scoring or not writer.finish_reason:
            self.pending.add(self.reasoning)


def _likeliest(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def _log_sum_exp(values: Logits) -> float:
    most = values.max()
    return float(most) + float(np.log(np.exp(values - most).sum()))

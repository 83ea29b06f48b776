"""A request's labels as a tree of tokens, so that a start that several share is computed once."""

from collections import defaultdict
from collections.abc import Sequence

from onnxmill.artifact import ModelSpec
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import brief, invalid


class LabelTree:
    def __init__(self, labels: Sequence[str], tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self.paths = {label: tuple(tokenizer.encode(label, False, spec)) for label in labels}
        self.depth = max(map(len, self.paths.values()))
        self.children: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for label, path in self.paths.items():
            if not path or not tokenizer.special_ids.isdisjoint(path):
                raise invalid("labels", f"has {brief(label)}, which is no text to this model")
            for length, token in enumerate(path):
                self.children[path[:length]].add(token)

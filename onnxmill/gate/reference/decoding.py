"""Runs a transformers model step by step, as an answer is written, on several rows at once."""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from onnxmill.artifact import ModelSpec
from onnxmill.gate.reference import check_transformers, runs_layerwise, runs_remote_code
from onnxmill.gate.reference.loading import outline
from onnxmill.gate.reference.lockstep import in_lockstep, pool_products
from onnxmill.gate.reference.streamed import stream_weights
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.gate.reference.whole import WholeModel

# Rows that go together hold their activations at the same time.
_TOKENS_TOGETHER = 4096


@dataclass
class Context:
    """Some tokens, and transformers' own cache of them, if there is one."""

    tokens: list[int] = field(default_factory=list)
    cache: Any = None

    def copy(self) -> "Context":
        return Context(self.tokens, deepcopy(self.cache))


class Step(NamedTuple):
    """`context` is to hold `tokens`, and the last `scored` of those get logits."""

    context: Context
    tokens: list[int]
    scored: int


class DecodingModel:
    """`room` is the bytes of weights that may stay in memory, where the rest can be read again."""

    def __init__(self, folder: Path, spec: ModelSpec, trust_remote_code: bool, room: int) -> None:
        check_transformers(folder)
        remote = runs_remote_code(folder, trust_remote_code)
        if runs_layerwise(folder):
            self._module = outline(folder, remote)
            stream_weights(self._module, WeightFiles(folder), room)
        else:
            self._module = WholeModel(folder, remote).module
        pool_products(self._module)
        self._rope_switch = spec.rope_switch
        self._arguments = inspect.signature(self._module.forward).parameters
        self._cache_name = "cache" if "cache" in self._arguments else "past_key_values"
        # Remote code calls the cache's methods of its own day, and transformers has dropped many.
        self._has_cache = not remote
        # In some releases of transformers, a call with several tokens starts a layer's state anew.
        self.takes_chunks = self._has_cache and not spec.state_shapes

    def logits(self, steps: Sequence[Step]) -> list[NDArray[np.float32]]:
        """[scored, vocab] for each step. A cache is used where it holds a start of the tokens."""
        for step in steps:
            if not self._goes_on(step):
                step.context.tokens, step.context.cache = [], None
        runs = [partial(self._run, *step) for step in steps]
        new = [len(step.tokens) - len(step.context.tokens) for step in steps]
        with torch.no_grad():
            return [logits.numpy() for logits in in_lockstep(runs, new, _TOKENS_TOGETHER)]

    def _goes_on(self, step: Step) -> bool:
        (context, tokens, scored), switch = step, self._rope_switch
        known = len(context.tokens)
        # Beyond LongRoPE's switch, the earlier tokens have other keys too.
        passes_switch = switch is not None and known <= switch < len(tokens)
        is_start = known <= len(tokens) - max(scored, 1) and tokens[:known] == context.tokens
        return context.cache is not None and is_start and not passes_switch

    def _run(self, context: Context, tokens: list[int], scored: int) -> torch.Tensor:
        new = tokens[len(context.tokens) :]
        singly = context.tokens and not self.takes_chunks
        pieces = [[token] for token in new] if singly else [new]
        logits = torch.cat([self._forward(context, piece, max(scored, 1)) for piece in pieces])
        context.tokens = tokens
        return logits[len(logits) - scored :]

    def _forward(self, context: Context, tokens: list[int], kept: int) -> torch.Tensor:
        options = {self._cache_name: context.cache} if self._has_cache else {}
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = kept
        output = self._module(
            input_ids=torch.tensor([tokens]), use_cache=self._has_cache, return_dict=True, **options
        )
        context.cache = output.get(self._cache_name) if self._has_cache else None
        return output.logits[0, -kept:].clone()  # A view would hold on to every position's.

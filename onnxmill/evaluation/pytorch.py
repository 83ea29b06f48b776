"""Answers requests with the model that an artifact was made from, in PyTorch and fp32.

The template, the tokens, the sampling and the schemas are the engine's. Only the logits differ.
Importing this does not import torch.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path

from onnxmill.artifact import ModelSpec
from onnxmill.engine.generation import Generation, Outcome
from onnxmill.engine.limits import BatchLimits, cached_values
from onnxmill.engine.request import Request
from onnxmill.engine.scheduler import Scheduler
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.evaluation.isolated_answers import Answers, answer_isolated, collect
from onnxmill.gate.reference.scoring import start_torch
from onnxmill.progress import Progress, silent
from onnxmill.system.resources import available_memory

_SLOTS = 64
# A weight that is not kept is read again for each call, so calls are large.
_PROMPT_TOKENS = 2048
_WEIGHTS_SHARE, _CACHE_SHARE = 1 / 2, 1 / 4  # of the free memory


def answer_in_pytorch(
    artifact: Path,
    model: Path,
    requests: Sequence[Request],
    *,
    trust_remote_code: bool = False,
    now: datetime | None = None,
    progress: Progress = silent,
) -> list[Outcome]:
    """Each request's outcome, in order and without log-probabilities, from an isolated child.

    `artifact` gives the tokenizer, and `model` is its source as a patched folder. A call spends
    some seconds on loading, so a caller that saves its progress gives a few hundred at a time.
    """
    return answer_isolated(
        _answer, requests, artifact, model, trust_remote_code, now, progress=progress
    )


def _answer(
    requests: list[Request],
    artifact: Path,
    model: Path,
    trust_remote_code: bool,
    now: datetime | None,
    progress: Progress,
) -> Answers:
    progress("Loading PyTorch", 0, 1)
    start_torch()
    from onnxmill.evaluation.pytorch_runner import PyTorchRunner
    from onnxmill.gate.reference.decoding import DecodingModel

    spec, free = ModelSpec.read(artifact), available_memory()
    decoding = DecodingModel(model, spec, trust_remote_code, room=int(free * _WEIGHTS_SHARE))
    progress("Loading PyTorch", 1, 1)
    limits = _limits(spec, int(free * _CACHE_SHARE))
    with closing(Scheduler(PyTorchRunner(decoding, limits), limits)) as scheduler:
        generation: Generation[int] = Generation(scheduler, Tokenizer(artifact), spec, now=now)
        return collect(generation, requests, "Answering in PyTorch", progress)


def _limits(spec: ModelSpec, cache_bytes: int) -> BatchLimits:
    token_floats = cached_values(spec)
    state_floats = sum(map(math.prod, spec.state_shapes.values()))
    return BatchLimits(
        max_slots=_SLOTS,
        cache_tokens=cache_bytes // (4 * token_floats),
        chunk_size=_PROMPT_TOKENS,
        rope_switch=spec.rope_switch,
        state_tokens=state_floats // token_floats,
    )

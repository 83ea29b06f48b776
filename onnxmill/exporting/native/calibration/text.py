"""The calibration text: starting prompts, and what the model itself makes of them.

Sampled at temperature 1, it is text that the model expects, so no data set is needed. Unless the
prompts are the user's, it also strays from them: many short passages teach more than a few long.
"""

import json
import random
from collections.abc import Iterable, Iterator
from datetime import datetime
from importlib.resources import files
from itertools import cycle
from pathlib import Path

from onnxmill.artifact import WEIGHTS
from onnxmill.config.calibration import CalibrationSettings
from onnxmill.engine.model import Model
from onnxmill.engine.request import Request, RequestError, parse_request
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import BadInputError
from onnxmill.kernels.library import usable_library
from onnxmill.progress import Progress
from onnxmill.prompts.recipe_files import read_prompt_file

_LONGEST_PROMPT = 1024
_LONGEST_ANSWER, _LONGEST_IF_STRAYING = 192, 64
_STRAYS, _STRAY_TOKENS = 2, 2  # After each prompt, so many passages start from so many random ones.
_COMMON_TOKENS = 50_000  # A vocabulary has its rarer tokens last.
# Beside the weights. A larger cache would be quicker, and would set the peak of the whole export.
_SPARE_MEMORY = 1_500_000_000
# Some chat templates state the date, and the same seed must give the same text on any day.
_TEMPLATE_DATE = datetime(2025, 1, 1)


def starting_prompts(settings: CalibrationSettings, scored: Iterable[Request]) -> list[Request]:
    """Ours or the user's, less those that the gate scores: it must meet unseen text."""
    if settings.prompts is None:
        lines = (files(__package__) / "prompts.jsonl").read_text(encoding="utf-8").splitlines()
        prompts = [parse_request({**json.loads(line), "kind": None}) for line in lines]
    else:
        rows = read_prompt_file("calibration.prompts", settings.prompts)
        prompts = [prompt for row in rows for prompt in _each_prompt(row)]
        random.Random(settings.seed).shuffle(prompts)
    taken = {_wording(prompt) for request in scored for prompt in _each_prompt(request)}
    unseen = [prompt for prompt in prompts if _wording(prompt) not in taken]
    if not unseen:
        raise BadInputError(
            f"calibration.prompts ({settings.prompts or 'the shipped file'}) has no prompt besides "
            "those that the gate scores. Add more prompts, or give the gate another file."
        )
    return unseen


def check_token_ids(prompts: list[Request], vocab_size: int) -> None:
    ids = (max(one) for request in prompts for one in request.prompts if isinstance(one, tuple))
    if (largest := max(ids, default=0)) >= vocab_size:
        raise BadInputError(
            f"calibration.prompts has token id {largest}, and this model's ids are below "
            f"{vocab_size}. Correct or remove that row."
        )


def write_text(
    artifact: Path,
    prompts: list[Request],
    count: int,
    seed: int,
    progress: Progress,
    stray: bool = False,
) -> list[int]:
    """`count` token ids: prompts with their answers, laid end to end as in pre-training."""
    weights = (artifact / WEIGHTS).stat().st_size
    memory = weights + max(_SPARE_MEMORY, weights // 3)
    model = Model(artifact, memory=memory, kernels="onnxmill" if usable_library() else "stock")
    half_context, seeds = model.spec.context_length // 2, random.Random(seed)
    longest_answer = min(_LONGEST_IF_STRAYING if stray else _LONGEST_ANSWER, half_context)
    encoded = (encode_prompt(prompt, model.tokenizer) for prompt in prompts)
    starts: Iterator[list[int]] = cycle(
        _shortened(tokens, min(_LONGEST_PROMPT, half_context)) for tokens in encoded
    )
    if stray:
        starts = _with_strays(starts, model, seeds)
    text: list[int] = []
    written = 0

    def note_token(*_: object) -> None:
        nonlocal written
        if (written := written + 1) % 64 == 0:
            progress("Writing calibration text", min(written, count), count)

    while len(text) < count:
        # Answers that end early leave a shortfall, which the next round makes up.
        requests, room = [], count - len(text)
        for start in starts:
            requests.append(
                Request(
                    prompts=(tuple(start),), max_tokens=longest_answer, seed=seeds.getrandbits(62)
                )
            )
            if (room := room - len(start) - longest_answer) <= 0:
                break
        answers = dict(model.run(enumerate(requests), observe=note_token))
        for index, request in enumerate(requests):
            if isinstance(answer := answers[index], RequestError):
                raise BadInputError(f"The calibration text could not be written: {answer}")
            text += [*map(int, request.prompts[0]), *answer.token_ids]
        written = len(text)
    return text[:count]


def _with_strays(
    starts: Iterator[list[int]], model: Model, chance: random.Random
) -> Iterator[list[int]]:
    tokenizer, common = model.tokenizer, range(min(model.spec.vocab_size, _COMMON_TOKENS))
    words = [one for one in common if one not in tokenizer.special_ids and tokenizer.decode([one])]
    opening = tokenizer.encode("")  # its BOS, if it has one
    for start in starts:
        yield start
        yield from (opening + chance.choices(words, k=_STRAY_TOKENS) for _ in range(_STRAYS))


def encode_prompt(prompt: Request, tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode_request(prompt, _TEMPLATE_DATE)[0]
    except RequestError:  # A base model takes a chat as plain text.
        return tokenizer.encode("\n".join(turn.content for turn in prompt.messages))


def _shortened(tokens: list[int], longest: int) -> list[int]:
    """Cut in the middle: the start has the BOS, and the end the question and the answer's cue."""
    if len(tokens) <= longest:
        return tokens
    head = longest // 4
    return tokens[:head] + tokens[head - longest :]


def _each_prompt(request: Request) -> list[Request]:
    """A completion's body may hold several."""
    return [request.model_copy(update={"prompts": (one,)}) for one in request.prompts] or [request]


def _wording(request: Request) -> tuple[object, ...]:
    """What was asked, whether as a chat or as raw text, and however it was spaced."""
    parts = [
        *(turn.content for turn in request.messages if turn.role != "system"),
        *request.prompts,
    ]
    return tuple(" ".join(part.split()) if isinstance(part, str) else part for part in parts)

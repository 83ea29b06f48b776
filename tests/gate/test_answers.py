"""How answers end, and which of their tokens are marked."""

from pathlib import Path

import numpy as np
import pytest

from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.gate.answers import endings, loop_period, samples
from onnxmill.gate.figures import Endings
from onnxmill.gate.metrics import TraceDistances
from onnxmill.gate.traces import Trace
from tests.support.models import EOS

PROSE = list(range(100, 140))


def answer(ours, theirs=None, kl=0.0, name="row"):
    distances = np.full(len(ours), kl)
    return TraceDistances(
        Trace(name, "kind", [1], 0, Path()), distances, distances, ours, theirs or ours
    )


@pytest.mark.parametrize(
    ("tokens", "period"),
    [
        (PROSE, None),
        (PROSE + [7] * 15, None),
        (PROSE + [7] * 16, 1),
        (PROSE + [7, 8, 9] * 6 + [7], 3),
        (PROSE[:10] * 2, None),
        (PROSE[:10] * 3, 10),
        ([7] * 30 + PROSE, None),
    ],
)
def test_a_loop_is_three_rounds_at_the_end(tokens, period):
    assert loop_period(tokens) == period


def test_nothing_after_eos_counts():
    scores = [
        answer([5, EOS] + [7] * 20),
        answer([5, EOS, 6], theirs=[5, 6, EOS]),
        answer([5, 6, 7], theirs=[5, EOS, 7]),
        answer([7] * 20),
        answer([7] * 20, theirs=[7] * 19 + [8]),
    ]
    assert endings(scores, [EOS]) == Endings(
        answers=5, longest=22, ended=2, reference_ended=2, looped=2, reference_looped=1
    )


def test_marks_cover_whole_characters_and_the_worst_answer_leads(tiny_fp32):
    tokenizer = Tokenizer(tiny_fp32)
    ours = [*tokenizer.encode("AB春C"), EOS, 9]
    theirs = [*ours[:3], *tokenizer.encode("X"), *ours[4:]]  # In the middle of the 春.
    scores = [answer([9], name="fine"), answer(ours, theirs, kl=1.0, name="worst")]

    worst, fine = samples(scores, tokenizer, [EOS])

    assert (worst.name, fine.name) == ("worst", "fine")
    assert [(piece.text, piece.instead) for piece in worst.answer] == [
        ("AB", None),
        ("春", "X"),
        ("C<|im_end|>", None),
    ]

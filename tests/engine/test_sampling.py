import numpy as np
import pytest

from onnxmill.engine.request import parse_request
from onnxmill.engine.sampling import Sampler, log_probabilities

# Eight likely tokens, scattered over several of the sampler's blocks.
LIKELY = [700, 3, 255, 256, 999, 512, 40, 41]
LOGITS = np.full(1000, np.finfo(np.float32).min)
LOGITS[LIKELY] = np.log([0.35, 0.25, 0.15, 0.1, 0.07, 0.04, 0.03, 0.01])


def draws(count, logits=LOGITS, prompt=(0,), choice=0, allowed=None, **settings):
    sampler = Sampler(parse_request({"prompt": "x", "seed": 0} | settings), prompt, choice)
    logits = np.asarray(logits, np.float32)
    return [sampler.choose(logits, int(logits.argmax()), allowed) for _ in range(count)]


def by_sorting(temperature=1.0, top_k=8, top_p=1.0, min_p=0.0):
    """The textbook way, over LIKELY, which is in descending order."""
    p = np.exp(LOGITS[LIKELY].astype(float) / temperature)
    p[top_k:] = 0
    p /= p.sum()
    p[1:][p.cumsum()[:-1] >= top_p] = 0
    p[p < min_p * p[0]] = 0
    return p / p.sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.8},
        {"top_p": 0.4},
        {"top_p": 0},
        {"min_p": 0.25},
        {"temperature": 1.7, "top_k": 6, "top_p": 0.85, "min_p": 0.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(settings):
    count, expected = 3000, by_sorting(**settings)
    seen = np.bincount(draws(count, **settings), minlength=1000)[LIKELY]
    assert seen.sum() == count
    # Four standard deviations, which for an excluded token means never.
    assert np.all(abs(seen - count * expected) <= 4 * np.sqrt(count * expected * (1 - expected)))


def test_the_stream_depends_on_the_seed_and_the_choice_alone():
    assert draws(30, seed=-5) == draws(30, seed=-5)
    assert draws(30, seed=-5) != draws(30, seed=5)
    assert draws(30) != draws(30, choice=1)
    assert draws(30, seed=None) != draws(30, seed=None)


@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [
        ([3, 2, 0], {}, [0, 0, 0, 0]),
        ([3, 2, 0], {"logit_bias": {"2": 4}}, [2, 2, 2, 2]),
        ([3, 2, 0], {"frequency_penalty": 0.7}, [0, 0, 1, 0]),
        ([3, 2, 1.6], {"presence_penalty": 1.5}, [0, 1, 2, 0]),
        # Unlike OpenAI's two, this one counts the prompt, which is token 0.
        ([3, 2, 0], {"repetition_penalty": 2}, [1, 0, 0, 0]),
        ([-1, -1.5, -9], {"repetition_penalty": 2}, [1, 0, 0, 0]),
    ],
)
def test_bias_and_penalties(logits, settings, expected):
    assert draws(4, logits, temperature=0, **settings) == expected


@pytest.mark.parametrize("temperature", [0, 1e-30, 1])
def test_a_mask_outranks_a_bias(temperature):
    allowed = np.arange(1000) == 41
    settings = {"temperature": temperature, "top_k": 5, "logit_bias": {"3": 100}}
    assert set(draws(20, allowed=allowed, **settings)) == {41}


def test_log_probabilities_list_the_token_and_then_the_best():
    ids, values = zip(*log_probabilities(LOGITS + 5, 40, top=2), strict=True)
    assert ids == (40, 700, 3)
    assert np.exp(values) == pytest.approx([0.03, 0.35, 0.25], rel=1e-5)
    assert log_probabilities(LOGITS, 0, top=0) == [(0, -9999.0)]

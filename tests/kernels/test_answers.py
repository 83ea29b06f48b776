"""The operators against their references, in ONNX Runtime, on every target that this CPU runs."""

import numpy as np
import pytest

from tests.kernels import reference
from tests.kernels.cases import CASES, FLOAT, experts_call
from tests.kernels.machines import Runtime, assert_same_bits, every_target
from tests.kernels.matrices import ENCODINGS, normal, random_matrix


@pytest.mark.parametrize("name", CASES)
def test_every_target_gives_the_right_answer_with_the_same_bits(name):
    case = CASES[name]()
    first, *others = every_target()
    case.check(y := case.run(first))
    for machine in [*others, Runtime(threads=3)]:
        assert_same_bits(case.run(machine), y, machine)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_experts_round_as_linear_does(encoding):
    """This needs no allowance for the rounding of what `down` multiplies."""
    call = experts_call(np.random.default_rng(0), *3 * [encoding], size=128, count=3)
    expected = reference.experts(**call, linear=lambda **one: Runtime().run("Linear", one))
    y = Runtime().run("Experts", call)
    np.testing.assert_allclose(y, expected, rtol=0, atol=FLOAT * abs(expected).max())


def test_experts_that_are_packed_in_several_goes(monkeypatch):
    monkeypatch.setattr("onnxmill.kernels.weights._EXPERT_BYTES_AT_ONCE", 10_000)  # two of five
    case = CASES["experts, in int8"]()
    case.check(case.run(Runtime(threads=3)))


@pytest.mark.parametrize("encoding", sorted(ENCODINGS.keys() - {"fp32"}))
def test_activations_lose_less_than_with_the_stock_step_for_a_whole_row(encoding):
    random = np.random.default_rng(0)
    x, matrix = normal(random, 32, 960), random_matrix(random, encoding, 64, 960)
    turned = reference.rotate(x)
    steps = abs(turned).max(axis=1, keepdims=True) / 127
    rounded = reference.rotate(np.rint(turned / steps) * steps)
    ours = Runtime().run("Linear", {"x": x, "matrix": matrix, "scale": 1.0})
    exact, stock = (reference.linear(rows, matrix, 1) for rows in (x, rounded))
    assert np.linalg.norm(ours - exact) < 0.85 * np.linalg.norm(stock - exact)

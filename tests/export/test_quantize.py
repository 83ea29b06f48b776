"""Properties of the rotation and of rounding."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.quantize.allocation import Option, allocate
from onnxmill.quantize.blocks import BlockScheme, pack, quantize_blocks
from onnxmill.quantize.gptq import factor, quantize_gptq
from onnxmill.quantize.heads import quantize_heads, score_moments
from onnxmill.quantize.int8 import quantize_int8
from onnxmill.quantize.refinement import refine
from onnxmill.quantize.rotation import rotate, transposed, turned

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@st.composite
def matrices(draw, multiple=1):
    """Heavy tails, any magnitude, an offset, and a first row of zeros."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (draw(st.integers(2, 9)), multiple * draw(st.integers(1, 192 // multiple)))
    weight = random.standard_t(3, shape) + draw(st.sampled_from([0, 5]))
    weight[0] = 0
    return (weight * 10.0 ** draw(st.integers(-9, 2))).astype(np.float32)


@seeded
@given(matrices())
def test_rotating_both_sides_keeps_the_product_and_twice_undoes_it(weight):
    size = np.abs(weight).max()
    np.testing.assert_allclose(rotate(rotate(weight)), weight, atol=1e-5 * size)
    turned = rotate(weight)
    np.testing.assert_allclose(turned @ turned.T, weight @ weight.T, atol=1e-3 * size**2)


@pytest.mark.parametrize("shape", [(1, 5), (32, 32), (70, 33)])
def test_transposing_by_strips_moves_every_value(shape):
    matrix = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)[::-1]
    result = transposed(matrix)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, matrix.T)


def test_rotation_spreads_an_outlier_over_its_block():
    row = np.zeros((1, 192), np.float32)
    row[0, 70] = 8
    assert np.abs(rotate(row)).tolist() == [[0] * 64 + [1] * 64 + [0] * 64]


@seeded
@given(matrices())
def test_int8_uses_the_whole_range_and_errs_by_half_a_step(weight):
    codes, scales = quantize_int8(weight)
    assert np.abs(codes).max(axis=0).tolist() == [0] + [127] * (len(weight) - 1)
    assert (np.abs(codes.T * scales[:, None] - rotate(weight)) <= 0.501 * scales[:, None]).all()


@seeded
@given(matrices(multiple=32), st.sampled_from([4, 8]), st.sampled_from([16, 32]))
def test_blocks_err_by_half_a_step_that_is_no_wider_than_needed(weight, bits, block_size):
    blocks = quantize_blocks(weight, BlockScheme(bits, block_size))
    wanted, steps = rotate(weight).reshape(blocks.codes.shape), blocks.scales * blocks.units
    assert max(blocks.codes.max(), blocks.zeros.max()) < 2**bits
    assert (np.abs(blocks.values().reshape(wanted.shape) - wanted).max(2) <= 0.501 * steps).all()
    widest = 2 * np.abs(wanted).max(axis=2) / (2**bits - 1)
    assert (steps <= 1.001 * (widest + blocks.units)).all()


def test_nibbles_pack_low_half_first_and_pad_to_a_byte():
    assert pack(np.array([[1, 2, 15]], np.uint8), 4).tolist() == [[0x21, 0x0F]]


def correlated_inputs(random, width, tokens=2000):
    mixing = random.normal(size=(width // 4, width)) * random.lognormal(0, 1, width)
    x = random.normal(size=(tokens, width // 4)) @ mixing + random.normal(size=(tokens, width))
    return x.astype(np.float32)


@settings(seeded, max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from([64, 96, 320]), st.sampled_from([16, 32]))
def test_gptq_halves_the_output_error_on_inputs_that_it_has_not_seen(seed, width, block_size):
    random, scheme = np.random.default_rng(seed), BlockScheme(4, block_size)
    weight = random.normal(size=(64, width)).astype(np.float32)
    seen, unseen = np.split(correlated_inputs(random, width), 2)

    def error(blocks):
        return np.mean((unseen @ (rotate(blocks.values()) - weight).T) ** 2)

    calibrated = quantize_gptq(weight, factor(seen.T @ seen), scheme)
    assert error(calibrated) < error(quantize_blocks(weight, scheme)) / 2


@seeded
@given(matrices(multiple=32), st.sampled_from([4, 8]), st.sampled_from([0, 1, 1000]))
def test_gptq_stays_in_range_and_close_with_too_few_inputs_or_none(weight, bits, tokens):
    x = correlated_inputs(np.random.default_rng(0), weight.shape[1], tokens)
    blocks = quantize_gptq(weight, factor(x.T @ x), BlockScheme(bits, 32))
    assert max(blocks.codes.max(), blocks.zeros.max()) < 2**bits
    assert not blocks.values()[0].any()
    assert np.linalg.norm(blocks.values() - rotate(weight)) < 4 / 2**bits * np.linalg.norm(weight)


@settings(seeded, max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from([48, 96, 320]), st.sampled_from([16, 32]))
def test_refining_lowers_the_error_and_raises_no_outputs(seed, width, block_size):
    random, scheme = np.random.default_rng(seed), BlockScheme(4, math.gcd(width, block_size))
    weight = random.normal(size=(64, width)).astype(np.float32)
    x = correlated_inputs(random, width)
    upper, blocks = factor(x.T @ x).upper, quantize_blocks(weight, scheme)

    def misses():
        return upper.T @ (rotate(weight) - blocks.values()).T

    before = np.square(misses()).sum(axis=0)
    refine(blocks, misses(), upper, scheme.top)
    after = np.square(misses()).sum(axis=0)
    assert (after <= before * 1.0001).all() and after.sum() < 0.9 * before.sum()
    assert blocks.codes.max() <= scheme.top and blocks.scales.min() >= 1


def test_gptq_gains_by_its_search_and_again_by_its_second_sweep(monkeypatch):
    random = np.random.default_rng(0)
    weight, x = random.normal(size=(256, 320)).astype(np.float32), correlated_inputs(random, 320)
    inputs = factor(x.T @ x)

    def error(draft=False):
        blocks = quantize_gptq(weight, inputs, BlockScheme(4, 32), draft)
        return np.square((rotate(weight) - blocks.values())[:, inputs.order] @ inputs.upper).sum()

    refined = error()
    monkeypatch.setattr("onnxmill.quantize.gptq.refine", lambda *_: None)
    assert refined < 0.99 * error() < 0.9 * error(draft=True)


def test_solving_undoes_the_damped_moments():
    random = np.random.default_rng(0)
    x, rows = correlated_inputs(random, 192), random.normal(size=(5, 192)).astype(np.float32)
    moments = x.T @ x
    damped = moments + np.diag(0.3 * moments.diagonal() + 0.01 * moments.diagonal().mean())
    np.testing.assert_allclose(factor(moments).solve(rows @ damped), rows, atol=1e-2)


options = st.lists(st.builds(Option, st.integers(1, 50), st.floats(0, 9)), min_size=1, max_size=4)


@seeded
@given(st.dictionaries(st.text(max_size=2), options, max_size=6), st.integers(0, 120))
def test_an_allocation_fits_and_leaves_no_upgrade_that_would(choices, spare):
    budget = sum(min(each).size for each in choices.values()) + spare
    taken = {name: choices[name][index] for name, index in allocate(choices, budget).items()}
    left = budget - sum(option.size for option in taken.values())
    assert left >= 0
    for name, now in taken.items():
        assert all(o.loss >= now.loss or o.size > now.size + left for o in choices[name])


def test_bytes_go_where_they_remove_most_loss():
    choices = {"dull": [Option(4, 1), Option(8, 0)], "keen": [Option(4, 5), Option(8, 0)]}
    assert allocate(choices, 12) == {"dull": 0, "keen": 1}


@pytest.mark.parametrize(("size", "pairs"), [(64, 32), (24, 6), (20, 0)])
def test_rounding_heads_for_their_scores_cuts_the_scores_error_and_leaves_values_alone(size, pairs):
    random, scheme = np.random.default_rng(0), BlockScheme(4, 32)
    frequencies = 1e6 ** -np.linspace(0, 1, pairs)
    # Four query heads, two of keys and two of values, which each keep to a few directions.
    weight = random.normal(size=(8, size, 3)) @ random.normal(size=(8, 3, 128))
    weight = np.concatenate(weight + 0.3 * random.normal(size=weight.shape), dtype=np.float32)
    seen, unseen = random.standard_normal((2, 1000, 128), np.float32)

    def heads(x, matrix):
        return np.split((x @ matrix.T).reshape(len(x), 8, size), [4, 6], axis=1)[:2]

    def scores(matrix):
        angles = np.arange(100)[:, None, None] * frequencies
        query, key = (turned(x, angles) for x in heads(unseen[:100], matrix))
        return np.tril(np.einsum("qhd,khd->hqk", query, np.repeat(key, 2, axis=1)))

    def error(blocks):
        return np.mean((scores(rotate(blocks.values())) - scores(weight)) ** 2)

    inputs, moments = factor(seen.T @ seen), score_moments(*heads(seen, weight), frequencies)
    plain = quantize_gptq(weight, inputs, scheme)
    fitted = quantize_heads(weight, inputs, scheme, moments)
    assert error(fitted) < 0.75 * error(plain)
    assert np.mean(fitted.codes[6 * size :] == plain.codes[6 * size :]) > 0.99

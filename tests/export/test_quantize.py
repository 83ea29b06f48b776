"""Properties of the rotation and of rounding."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.quantize.blocks import BlockScheme, pack, quantize_blocks
from onnxmill.quantize.int8 import quantize_int8
from onnxmill.quantize.rotation import rotate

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

"""The workbench's quick steps, on our kernels, against its plain ones."""

from contextlib import contextmanager

import numpy as np
import pytest

from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.calibration.int4 import layer_schemes
from onnxmill.exporting.native.calibration.workbench import open_workbench
from onnxmill.graph.steps import layer_steps
from tests.export.running import random_rows, source_model
from tests.support.models import ROPE_SWITCH

# Between them: biases, sinks, windows, a soft cap, sparse blocks, LongRoPE, each norm on heads,
# shared keys, growing queries, layers without RoPE, and a state.
KINDS = [
    "Qwen2.5-0.5B",
    "gpt-oss-20b",
    "gemma-2-2b-it",
    "Phi-3-small-8k-instruct",
    "Phi-4-mini-instruct",
    "OLMo-2-1124-7B",
    "gemma-4-E2B-it",
    "Ministral-3-3B-2512",
    "SmolLM3-3B",
    "Qwen3.5-27B",
]


@contextmanager
def bench_of(folder, name="SmolLM2-135M-Instruct"):
    exported = native.export(source_model(folder, name))
    with open_workbench(exported, folder) as bench:
        yield exported, bench


def two_rows(length):
    return np.reshape(random_rows(2 * length), (2, length))


@pytest.mark.parametrize(
    "name, length",
    [*((name, ROPE_SWITCH + 21) for name in KINDS), ("Phi-4-mini-instruct", ROPE_SWITCH)],
)
def test_quick_steps_are_far_closer_to_the_plain_ones_than_4_bits_are_to_floats(
    tmp_path, name, length
):
    with bench_of(tmp_path, name) as (exported, bench):
        schemes, batches = layer_schemes(exported), bench.embed(two_rows(length))

        def after(step, roundings, quick):
            bench.advance(step, moved := list(batches), roundings, quick)
            made = moved[0].arrays
            return np.hstack([made[part] for part in ("x", "hidden", "aside") if part in made])

        for step in layer_steps(exported.architecture):
            exact, rounded = after(step, {}, False), after(step, schemes, False)
            room = np.linalg.norm(rounded - exact) / 4
            assert 0 < np.linalg.norm(after(step, {}, True) - exact) < room
            assert 0 < np.linalg.norm(after(step, schemes, True) - rounded) < room
            bench.advance(step, batches)


def test_a_bare_product_leaves_out_the_bias(tmp_path):
    with bench_of(tmp_path, "Phi-3-small-8k-instruct") as (exported, bench):
        weight = exported.weights["layers.0.down"].read()
        x = np.random.default_rng(0).normal(0, 0.01, (9, weight.shape[1])).astype(np.float32)
        miss = bench.multiplier("layers.0.down")(x) - x @ weight.T
    assert "layers.0.down.bias" in exported.weights
    assert np.linalg.norm(miss) < 0.02 * np.linalg.norm(x @ weight.T)


def test_a_batchs_first_rows_go_on_as_they_would_within_it(tmp_path):
    with bench_of(tmp_path, "gemma-4-E2B-it") as (exported, bench):
        batches = bench.embed(two_rows(20))
        for step in layer_steps(exported.architecture):
            first = [batches[0].first_rows(1)]
            bench.advance(step, first)
            bench.advance(step, batches)
            np.testing.assert_allclose(first[0].x, batches[0].x[:20], atol=1e-4)

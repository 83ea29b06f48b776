"""Whole models: what lies between the operators changes no bit either."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import onnxmill
from onnxmill.artifact import ModelSpec
from onnxmill.engine.runners.fused import FusedGraph
from onnxmill.engine.runners.interface import Chunk
from onnxmill.engine.runners.session import with_threads
from onnxmill.families.catalog import FAMILIES
from onnxmill.kernels.pages import PageLayout
from tests.kernels.machines import assert_same_bits
from tests.kernels.paging import turns
from tests.support.models import ROPE_SWITCH, VOCAB_SIZE, build, tiny_model

_PAGES = 3  # of each row


def logits_in_turns(graph, rows, cuts, first_scored=0):
    """By row, from its `first_scored` token on. The cache and the states start out full of NaN."""
    cache = np.full((_PAGES * len(rows), graph.page_bytes), 0xFF, np.uint8)
    states = np.full((len(rows), graph.state_floats), np.nan, np.float32)
    results, short = [[] for _ in rows], SimpleNamespace(long_rope=False)
    for turn in turns(dict(enumerate(map(len, rows))), cuts):
        chunks = [
            Chunk(
                short, rows[row][start:end], start, len(range(max(start, first_scored), end)), True
            )
            for row, start, end in turn
        ]
        slots = [row for row, _, _ in turn]
        tables = [range(_PAGES * row, _PAGES * (row + 1)) for row in slots]
        logits = graph.run(cache, chunks, tables, states, slots)
        for row, chunk in zip(slots, chunks, strict=True):
            own, logits = np.split(logits, [chunk.scored])
            results[row].append(own)
    return [np.concatenate(own) for own in results]


@pytest.mark.parametrize(
    "name", ["gemma-4-E2B-it", "gemma-4-26B-A4B", "Qwen3.5-35B-A3B", "OLMo-2-1124-7B"]
)
def test_a_token_has_the_same_bits_in_any_call(tmp_path, name):
    artifact = build(tiny_model(tmp_path / "source", name), tmp_path / "artifact", "int8")
    graph = FusedGraph(artifact, ModelSpec.read(artifact), with_threads(None, 1))
    rows = [np.random.default_rng(n).integers(VOCAB_SIZE, size=n).tolist() for n in (45, 21)]
    alone = np.concatenate([logits_in_turns(graph, [row], [()])[0][13:] for row in rows])
    assert np.isfinite(alone).all()
    for cuts in ([range(45), range(21)], [(5, 30), (7, 9, 20)]):
        together = logits_in_turns(graph, rows, cuts, first_scored=13)
        assert_same_bits(np.concatenate(together), alone)


def test_a_long_row_in_a_layer_that_has_no_long_rope(tmp_path, monkeypatch):
    def unlike(config, honest=FAMILIES["phi3"]):
        architecture, layout = honest(config)
        first, *others = architecture.layers
        return replace(architecture, layers=(first.with_mixer(long_rope=None), *others)), layout

    monkeypatch.setitem(FAMILIES, "phi3", unlike)
    source = tiny_model(tmp_path / "source", "Phi-3-mini-128k-instruct")
    artifact = build(source, tmp_path / "artifact", "fp32")
    row = [3 + i % 200 for i in range(ModelSpec.read(artifact).context_length - 1)]
    assert len(row) > ROPE_SWITCH
    stock, ours = (onnxmill.load(artifact, threads=1, kernels=k) for k in ("stock", "onnxmill"))
    np.testing.assert_allclose(ours.logits(row), stock.logits(row), atol=1e-3)


def test_only_layers_with_keys_of_their_own_take_room_in_a_page():
    layout, head = PageLayout({1: (2, 16), 4: (1, 32)}, int8=False), 2 * 16 * 16 * 4
    assert (layout.offset(1), layout.offset(4), layout.page_bytes) == (0, 2 * head, 5 * head)
    assert PageLayout({}, int8=False).page_bytes > 0

"""A token's bits do not depend on its batch, its chunk, its pages or the threads."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.cases import CASES, LAYERS, STATES, experts_call, gated_call, layer_and_rows
from tests.kernels.machines import Runtime, assert_same_bits, every_target
from tests.kernels.matrices import ENCODINGS, INT4, normal
from tests.kernels.paging import Cache, Row, attend_in_turns

both_caches = pytest.mark.parametrize("int8", [True, False], ids=["int8 cache", "float cache"])


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_product_alone_or_in_any_batch(random, encoding):
    call = gated_call(random, encoding, encoding, rows=90) | {"x": normal(random, 90, 192)}
    for machine in every_target():
        packed = machine.packed(call)
        whole = machine.run("Linear", packed)
        for count in (*range(1, 14), 41):
            rows = random.permutation(90)[:count]
            part = packed | {name: call[name][rows] for name in ("x", "residual")}
            assert_same_bits(machine.run("Linear", part), whole[rows], machine)


@pytest.mark.parametrize("encoding", ["fp32", "int8", INT4])
def test_experts_alone_or_in_any_batch_on_any_threads(random, encoding):
    call = experts_call(random, *3 * [encoding], rows=90, width=320, size=96, count=7, active=3)
    whole = Runtime().run("Experts", call)
    for machine in [*every_target(), *(Runtime(threads=count) for count in (2, 5, 16))]:
        packed = machine.packed(call)
        for count in (1, 2, 13, 90):
            rows = random.permutation(90)[:count]
            part = packed | {name: call[name][rows] for name in ("x", "logits", "residual")}
            assert_same_bits(machine.run("Experts", part), whole[rows], machine)


@pytest.mark.parametrize("name", STATES)
def test_a_state_prefilled_or_decoded_alone_or_in_a_batch(random, name):
    make_layer, options = STATES[name]
    layer = make_layer(random, **options | {"lengths": (50, 33, 2)})
    rows = (replace(layer, rows=[row]) for row in layer.rows)
    alone = np.concatenate([row.run_in_turns(Runtime(), [()]) for row in rows])
    assert_same_bits(layer.run_in_turns(Runtime(), map(range, layer.lengths)), alone)
    for machine in [*every_target(), Runtime(threads=5)]:
        cuts = [random.integers(length, size=3) for length in layer.lengths]
        assert_same_bits(layer.run_in_turns(machine, cuts), alone, machine)


@pytest.mark.parametrize("threads", [2, 5, 16, 300])
def test_any_number_of_threads(threads):
    large = ["more rows than a cache holds", "RMS norm, 2560 wide", "look-up in int8, 1088 wide"]
    for name in (*large, "int8 cache, heads of 64", "float cache, three spans"):
        case = CASES[name]()
        assert_same_bits(case.run(Runtime(threads=threads)), case.run(Runtime()), name)


@both_caches
@pytest.mark.parametrize(
    "name",
    [
        *("heads of 24", "seven heads to a KV head", "softcap", "sparse blocks of 3"),
        "sinks, and queries that grow",
        *(name for name in LAYERS if "spans" in name),
    ],
)
def test_attention_prefilled_or_decoded_alone_or_in_a_batch(random, int8, name):
    longest = max(LAYERS[name].get("lengths", [50]))
    layer, rows = layer_and_rows(random, int8, **LAYERS[name] | {"lengths": (longest, 33, 2)})
    alone = np.concatenate([attend_in_turns(Runtime(), layer, [row], [()]) for row in rows])
    decoded = [[*range(len(row.qkv))][-30:] for row in rows]
    assert_same_bits(attend_in_turns(Runtime(), layer, rows, decoded), alone)
    for machine in every_target():
        cuts = [random.integers(len(row.qkv), size=6) for row in rows]
        assert_same_bits(attend_in_turns(machine, layer, rows, cuts), alone, machine)


@both_caches
def test_a_row_reads_pages_that_a_later_chunk_of_the_call_fills(random, int8):
    layer, [first, other] = layer_and_rows(random, int8, lengths=(40, 45))
    second = Row(np.concatenate([first.qkv[:32], other.qkv[32:]]))
    cache = Cache(Runtime(threads=3), layer, [first, second])
    cache.tables[second][:2] = cache.tables[first][:2]
    shared, _ = cache.attend((second, 32, 45), (first, 0, 40))
    assert_same_bits(shared, attend_in_turns(Runtime(), layer, [second], [()])[32:])


@both_caches
@pytest.mark.parametrize("kept", [16, 20, 21])
@pytest.mark.parametrize("stale", [1e30, np.nan])
def test_what_another_row_left_after_a_shared_prefix_is_harmless(random, int8, kept, stale):
    """The same goes for rejected drafts."""
    layer, [row] = layer_and_rows(random, int8, lengths=(30,))
    earlier = Row(row.qkv.copy())
    earlier.qkv[kept:] = stale
    cache = Cache(Runtime(), layer, [earlier, row])
    cache.attend((earlier, 0, 30))
    cache.pages[cache.tables[row]] = cache.pages[cache.tables[earlier]]
    decoded = np.concatenate([cache.attend((row, at, at + 1))[0] for at in range(kept, 30)])
    assert_same_bits(decoded, attend_in_turns(Runtime(), layer, [row], [()])[kept:])

"""The cache maps what its rows need, and not the whole budget."""

import numpy as np
import psutil
import pytest

from onnxmill.engine.model import Model
from onnxmill.kernels.memory import GrowingCache, zeroed_bytes


def test_a_cache_keeps_its_pages_as_it_grows():
    cache, written = GrowingCache(1000), np.random.default_rng(0).integers(256, size=(5000, 1000))
    for count in (1, 3, 5000):
        cache.grow(count)
        cache.pages[:] = written[:count]
    cache.grow(9000)
    assert np.array_equal(cache.pages[:5000], written)
    assert cache.pages.shape == (9000, 1000) and not cache.pages[5000:].any()


def test_a_short_answer_takes_little_address_space(tiny_int8):
    """`ulimit -v` counts it, and `fork` fails once neighbouring caches outgrow the machine."""
    model = Model(tiny_int8, 1, memory="4GB", kernels="onnxmill")
    before = psutil.Process().memory_info().vms
    next(stream := model.stream("Hi", max_tokens=50, ignore_eos=True))
    assert psutil.Process().memory_info().vms - before < 2 * 10**9
    stream.close()


def test_memory_that_cannot_be_mapped_is_a_memory_error():
    with pytest.raises(MemoryError):
        zeroed_bytes(2**60)

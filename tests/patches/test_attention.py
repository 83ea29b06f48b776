import itertools

import pytest
import torch

from onnxmill.source import remote_phi3small
from onnxmill.source.remote_phi3small import BlockSparseParams, attend

pytestmark = pytest.mark.compat

PATTERNS = [
    None,
    BlockSparseParams(4, 2, 3, False),
    BlockSparseParams(4, 2, 3, True),
    BlockSparseParams(2, 1, 8, False),  # more strides than heads, so heads step by two
]


def random_qkv(batch, length, heads=4):
    return torch.randn(3, batch, heads, length, 8, generator=torch.Generator().manual_seed(0))


def one_query(q, k, v, head, position, sparse):
    """The rule, spelled out for one head and position of one row."""

    def sees(key):
        if sparse is None:
            return True
        i, j = position // sparse.block_size, key // sparse.block_size
        shift = 0 if sparse.same_for_all_heads else head * max(1, sparse.vertical_stride // len(q))
        return i - j < sparse.local_blocks or (j + shift + 1) % sparse.vertical_stride == 0

    seen = list(filter(sees, range(position + 1)))
    return (k[head, seen] @ q[head, position] * 0.7).softmax(0) @ v[head, seen]


@pytest.mark.parametrize("sparse", PATTERNS)
def test_blocks_of_queries_follow_the_rule(sparse, monkeypatch):
    monkeypatch.setattr(remote_phi3small, "MAX_SCORES", 4 * 45 * 7)
    q, k, v = random_qkv(1, 45)
    output = attend(q, k, v, 0.7, sparse=sparse)
    for head, position in itertools.product(range(4), range(45)):
        expected = one_query(q[0], k[0], v[0], head, position, sparse)
        torch.testing.assert_close(output[0, head, position], expected)


@pytest.mark.parametrize("sparse", PATTERNS[:2])
@pytest.mark.parametrize("new", [40, 9, 1])
def test_padding_and_cached_tokens_change_nothing(sparse, new):
    q, k, v = random_qkv(3, 40)
    spans = [slice(7, 40), slice(0, 35), slice(0, 40)]
    mask = torch.zeros(3, 40, dtype=torch.long)
    expected = torch.zeros_like(q)
    for row, span in enumerate(spans):
        mask[row, span] = 1
        alone = (part[row, None, :, span] for part in (q, k, v))
        expected[row, :, span] = attend(*alone, 0.7, sparse=sparse)[0]
    output = attend(q[:, :, -new:], k, v, 0.7, mask, sparse)
    torch.testing.assert_close(output, expected[:, :, -new:])


def test_no_large_tensor_is_made_beyond_8192_tokens():
    q, k, v = random_qkv(1, 8200, heads=2)
    sparse = BlockSparseParams(64, 16, 8, False)
    with torch.profiler.profile(profile_memory=True) as profile:
        output = attend(q, k, v, 0.7, sparse=sparse)
    # All scores at once would take 538 MB.
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 80e6
    torch.testing.assert_close(output[0, 1, -1], one_query(q[0], k[0], v[0], 1, 8199, sparse))

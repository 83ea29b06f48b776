"""The order in which queued rows start."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from onnxmill.engine.row import Row

_BLOCK = 32  # A shorter shared start is not worth a place in the order.


def in_starting_order(rows: Iterable[Row], group: Callable[[Row], int]) -> list[Row]:
    """Within each of the runner's groups, rows with a shared start follow one another, so that it
    is still cached. Otherwise the longest answers go first, to keep the batch full to the end.
    """
    # The prompts form a tree of token blocks. Each node is as urgent as its longest answer.
    nodes: dict[tuple[int, ...], int] = {}
    longest: defaultdict[int, int] = defaultdict(int)
    paths: dict[Row, list[int]] = {}
    for row in rows:
        node, paths[row] = -1, []
        for end in range(_BLOCK, len(row.tokens) + 1, _BLOCK):
            node = nodes.setdefault((node, *row.tokens[end - _BLOCK : end]), len(nodes))
            longest[node] = max(longest[node], row.max_tokens)
            paths[row].append(node)

    def place(row: Row) -> tuple[object, ...]:
        branches = ((-longest[node], node) for node in paths[row])
        return (-group(row), *branches, (-row.max_tokens, -1))

    return sorted(paths, key=place)

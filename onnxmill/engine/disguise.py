"""Tells which characters of a rendered chat came from its messages.

The chat is rendered a second time, with some of the messages' characters swapped for private
ones. The two texts then differ just where those characters ended up, however the template cut
and joined them. For that it must take the same branches, so its tests see through the swap.
"""

import sys
from collections.abc import Iterable

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

# The string methods and filters that look for their first argument.
_SEARCHES = frozenset(
    {
        *("split", "rsplit", "partition", "rpartition", "replace", "count"),
        *("find", "rfind", "index", "rindex", "startswith", "endswith"),
        *("strip", "lstrip", "rstrip", "trim", "removeprefix", "removesuffix"),
    }
)
VARIABLE = "_disguise"


class Disguise:
    def __init__(self, characters: Iterable[str], taken: set[str]) -> None:
        """No stand-in is one of the `taken` characters."""
        unused = (code for code in range(sys.maxunicode, 0, -1) if chr(code) not in taken)
        self._stand_ins = dict(zip(map(ord, sorted(characters)), unused, strict=False))
        self._originals = {stand_in: code for code, stand_in in self._stand_ins.items()}

    def hide(self, text: str) -> str:
        return text.translate(self._stand_ins)

    def reveal(self, value: object) -> object:
        return value.translate(self._originals) if isinstance(value, str) else value

    def as_in(self, sought: object, searched: object) -> object:
        """What to look for in a text that may be disguised."""
        if isinstance(sought, tuple):
            return tuple(self.as_in(one, searched) for one in sought)
        disguised = isinstance(sought, str) and self.reveal(searched) != searched
        return self.hide(str(sought)) if disguised else sought


class SeeThrough(NodeTransformer):
    """Rewrites a template so that it treats disguised messages as it would the real ones."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        node.expr = _call("reveal", node.expr)
        for operand in node.ops:
            operand.expr = _call("reveal", operand.expr)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.node, nodes.Getattr) and node.node.attr in _SEARCHES and node.args:
            node.args[0] = _call("as_in", node.args[0], node.node.node)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.node and node.name in _SEARCHES and node.args:
            node.args[0] = _call("as_in", node.args[0], node.node)
        return node


def _call(method: str, *arguments: nodes.Expr) -> nodes.Expr:
    function = nodes.Getattr(nodes.Name(VARIABLE, "load"), method, "load")
    return nodes.Call(function, list(arguments), [], None, None).set_lineno(1)  # type: ignore[return-value]

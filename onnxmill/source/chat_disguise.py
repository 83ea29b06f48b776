"""Tells which characters of a rendered chat came from its messages.

The chat is rendered a second time, with some of the messages' characters swapped for rare
ones. The two texts then differ just where those characters ended up, however the template cut
and joined them. For that it must take the same branches, so its tests see through the swap.
"""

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
# Old Chinese characters: they have no case, and neither JSON nor `repr` escapes them.
_STAND_INS = range(0x2A6D6, 0x20000, -1)


class Disguise:
    def __init__(self, characters: Iterable[str], taken: set[str]) -> None:
        """No stand-in is one of the `taken` characters."""
        unused = (code for code in _STAND_INS if chr(code) not in taken)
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

    def evened(self, searched: object, sought: object) -> object:
        """Disguises the template's own copies of what is sought too, so that it finds them all."""
        if not (isinstance(searched, str) and isinstance(sought, str)):
            return searched
        real, hidden = searched.translate(self._originals), self.hide(sought)
        if real == searched or hidden == sought:
            return searched
        pieces, start = [], 0
        for piece in real.split(sought):
            pieces.append(searched[start : start + len(piece)])
            start += len(piece) + len(sought)
        return hidden.join(pieces)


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
            node.node.node, node.args[0] = _matched(node.node.node, node.args[0])
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.node and node.name in _SEARCHES and node.args:
            node.node, node.args[0] = _matched(node.node, node.args[0])
        return node


def _matched(searched: nodes.Expr, sought: nodes.Expr) -> tuple[nodes.Expr, nodes.Expr]:
    return _call("evened", searched, sought), _call("as_in", sought, searched)


def _call(method: str, *arguments: nodes.Expr) -> nodes.Expr:
    function = nodes.Getattr(nodes.Name(VARIABLE, "load"), method, "load")
    call = nodes.Call(function, list(arguments), [], None, None)
    call.set_lineno(1)
    return call

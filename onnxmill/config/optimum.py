"""The recipe's `optimum:` key."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field

from onnxmill.config.declarations import StrictKeys
from onnxmill.errors import BadInputError


class OptimumSettings(StrictKeys):
    quantizer: Literal["rotated", "avx2", "avx512", "avx512_vnni", "arm64"] = Field(
        default="rotated",
        description="onnxmill's rotated int8, or ORTQuantizer's dynamic int8 for that CPU",
    )
    exclude_nodes: tuple[str, ...] = Field(
        default=(), description="Graph nodes that stay in fp32; `*` is a wildcard"
    )

    def excluded(self, nodes: Iterable[str]) -> set[str]:
        """Those of `nodes` that stay in fp32. A pattern that matches none is a mistake."""
        names = list(nodes)
        found: set[str] = set()
        for pattern in self.exclude_nodes:
            matches = {name for name in names if fnmatchcase(name, pattern)}
            if not matches:
                examples = ", ".join(dict.fromkeys([*names[:8], *names[-1:]]))
                raise BadInputError(
                    f"optimum.exclude_nodes has {pattern!r}, which matches no node that would be "
                    f"quantized. This graph's are named like {examples}."
                )
            found |= matches
        return found

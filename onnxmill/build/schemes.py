"""Which encoding each matrix gets."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from onnxmill.artifact import Precision
from onnxmill.errors import UnsupportedModelError

_TOKEN_TABLES = ("embedding", "head")
_SMALLEST_BLOCK = 16  # for MatMulNBits


@dataclass(frozen=True)
class BlockScheme:
    bits: int
    block_size: int


Scheme: TypeAlias = Literal["fp32", "fp16", "int8"] | BlockScheme


def choose_scheme(name: str, width: int, precision: Precision) -> Scheme:
    if precision != "int4":
        return precision
    if width % _SMALLEST_BLOCK:
        raise UnsupportedModelError(
            f"int4 needs widths that are multiples of {_SMALLEST_BLOCK}, and {name} has {width}. "
            "Choose another precision."
        )
    # An error in a token table reaches the logits undiluted.
    if name in _TOKEN_TABLES:
        return BlockScheme(bits=8, block_size=math.gcd(width, 64))
    return BlockScheme(bits=4, block_size=math.gcd(width, 32))


def bytes_per_weight(scheme: Scheme) -> float:
    if isinstance(scheme, BlockScheme):
        scale_and_zero_bits = 16 + scheme.bits
        return (scheme.bits + scale_and_zero_bits / scheme.block_size) / 8
    return {"fp32": 4, "fp16": 2, "int8": 1}[scheme]

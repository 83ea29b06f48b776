"""Which encoding each matrix gets."""

import math
from typing import Literal, TypeAlias

from onnxmill.artifact import Precision
from onnxmill.errors import UnsupportedModelError
from onnxmill.quantize.blocks import BlockScheme

TOKEN_TABLES = ("embedding", "head")
# MatMulNBits takes no smaller block, and a larger one would span rotation blocks.
BLOCK_SIZES = (16, 32, 64)

Scheme: TypeAlias = Literal["fp32", "fp16", "int8"] | BlockScheme


def choose_scheme(name: str, width: int, precision: Precision) -> Scheme:
    return block_scheme(name, width) if precision == "int4" else precision


def block_scheme(name: str, width: int) -> BlockScheme:
    if width % min(BLOCK_SIZES):
        raise UnsupportedModelError(
            f"int4 needs widths that are multiples of {min(BLOCK_SIZES)}, and {name} has {width}. "
            "Choose another precision."
        )
    # An error in a token table reaches the logits undiluted.
    if name in TOKEN_TABLES:
        return BlockScheme(bits=8, block_size=math.gcd(width, 64))
    return BlockScheme(bits=4, block_size=math.gcd(width, 32))


def stored_bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    outputs, inputs = shape
    if isinstance(scheme, BlockScheme):
        blocks = inputs // scheme.block_size
        codes, zeros = inputs * scheme.bits // 8, -(-blocks * scheme.bits // 8)
        return outputs * (codes + zeros + blocks + 4)
    return outputs * {"fp32": 4 * inputs, "fp16": 2 * inputs, "int8": inputs + 4}[scheme]

"""Which encoding each matrix gets."""

import math
from typing import Literal, TypeAlias

from onnxmill.artifact import Precision
from onnxmill.errors import UnsupportedModelError
from onnxmill.families.architecture import Architecture, DenseMlp, Experts
from onnxmill.families.weights import Shapes
from onnxmill.graph.rotary import table_shapes
from onnxmill.quantize.blocks import BlockScheme

_TOKEN_TABLES = ("embedding", "head", "token_table")
# They are small, and an error in them changes which experts run, or lasts in a state.
_ALWAYS_FLOAT = ("router", "shared_gate", "strength", "decay")
# MatMulNBits takes no smaller block, and a larger one would span rotation blocks.
BLOCK_SIZES = (16, 32, 64)
_FEWEST_LAYERS_FOR_FINER = 16  # With fewer, the finer schemes would add over 4% to the layers.

Scheme: TypeAlias = Literal["fp32", "fp16", "int8"] | BlockScheme


def is_token_table(name: str) -> bool:
    return name.rpartition(".")[2] in _TOKEN_TABLES


def head_name(architecture: Architecture) -> str:
    return "embedding" if architecture.tied_head else "head"


def is_stack(name: str) -> bool:
    """Whether the matrix is every expert's, one after another."""
    return ".experts." in name


def expert_count(architecture: Architecture, stack: str) -> int:
    mlp = architecture.layers[int(stack.split(".")[1])].mlp
    assert isinstance(mlp, Experts)
    return mlp.count


def choose_scheme(name: str, width: int, precision: Precision) -> Scheme:
    if name.rpartition(".")[2] in _ALWAYS_FLOAT:
        return "fp32"
    return block_scheme(name, width) if precision == "int4" else precision


def block_scheme(name: str, width: int) -> BlockScheme:
    if width % min(BLOCK_SIZES):
        raise UnsupportedModelError(
            f"int4 needs widths that are multiples of {min(BLOCK_SIZES)}, and {name} has {width}. "
            "Choose another precision."
        )
    # An error in a token table reaches the logits undiluted.
    if is_token_table(name):
        return widest_scheme(width)
    return BlockScheme(bits=4, block_size=math.gcd(width, 32))


def widest_scheme(width: int) -> BlockScheme:
    return BlockScheme(bits=8, block_size=math.gcd(width, max(BLOCK_SIZES)))


def finer_schemes(architecture: Architecture, shapes: Shapes) -> dict[str, BlockScheme]:
    """For the few matrices of a calibrated int4 whose errors count most: those at both ends."""
    layers, last = architecture.layers, len(architecture.layers) - 1
    if len(layers) < _FEWEST_LAYERS_FOR_FINER or not all(
        isinstance(one.mlp, DenseMlp) for one in layers
    ):
        return {}
    ends = (0, *range(len(layers) - len(layers) // 8, last))
    short = {f"layers.{number}.down": BlockScheme(4, min(BLOCK_SIZES)) for number in ends}
    wide = (f"layers.{last}.up", f"layers.{last}.down")
    return short | {name: widest_scheme(shapes[name][1]) for name in wide}


def stored_bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    outputs, inputs = shape
    if isinstance(scheme, BlockScheme):
        blocks = inputs // scheme.block_size
        codes, zeros = inputs * scheme.bits // 8, -(-blocks * scheme.bits // 8)
        return outputs * (codes + zeros + blocks + 4)
    return outputs * {"fp32": 4 * inputs, "fp16": 2 * inputs, "int8": inputs + 4}[scheme]


def artifact_bytes(architecture: Architecture, shapes: Shapes, precision: Precision) -> int:
    """About the size of `weights.data`."""
    tables = sum(4 * math.prod(shape) for shape in table_shapes(architecture).values())
    return tables + sum(
        stored_bytes(shape, choose_scheme(name, shape[1], precision))
        for name, shape in shapes.items()
        if len(shape) == 2
    )


def largest_matrix(architecture: Architecture, shapes: Shapes) -> int:
    """In weights. Each expert's is a matrix of its own."""
    return max(
        math.prod(shape) // (expert_count(architecture, name) if is_stack(name) else 1)
        for name, shape in shapes.items()
    )

"""What a position does to queries and keys: the cos and sin tables, and the growth of queries.

Layers with the same RoPE share their tables. A LongRoPE table serves both regimes: `switch` short
rows, then the long ones. An offset per row then chooses the regime, so long and short rows can
share a batch.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.families.architecture import Architecture, Attention, QueryGrowth, Rope
from onnxmill.graph.tape import Tape

COS, SIN = "rotary.cos", "rotary.sin"  # of the first layer that has RoPE


def table_names(architecture: Architecture, layer: int) -> tuple[str, str] | None:
    """Of this layer's cos and sin; None for a layer without RoPE."""
    attentions = architecture.attentions
    if layer not in attentions or (mixer := attentions[layer]).rope is None:
        return None
    distinct = dict.fromkeys((one.rope, one.long_rope) for one in attentions.values() if one.rope)
    number = list(distinct).index((mixer.rope, mixer.long_rope))
    return (f"rotary.{number}.cos", f"rotary.{number}.sin") if number else (COS, SIN)


def table_users(architecture: Architecture) -> dict[tuple[str, str], Attention]:
    """Each pair of tables, with one of the layers that read it."""
    return {
        names: mixer
        for layer, mixer in architecture.attentions.items()
        if (names := table_names(architecture, layer))
    }


def rotary_tables(architecture: Architecture) -> dict[str, NDArray[np.float32]]:
    """Each is [rows, rotated dimensions / 2]."""
    length = architecture.context_length
    return {
        name: np.concatenate([_table(wave, rope, rows) for rope, rows in regimes(mixer, length)])
        for names, mixer in table_users(architecture).items()
        for name, wave in zip(names, (np.cos, np.sin), strict=True)
    }


def table_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    length = architecture.context_length
    return {
        name: (sum(rows for _, rows in regimes(mixer, length)), turning_pairs(mixer))
        for names, mixer in table_users(architecture).items()
        for name in names
    }


def regimes(mixer: Attention, context_length: int) -> list[tuple[Rope, int]]:
    """The parts of a layer's tables, and how many rows each has."""
    if mixer.rope and (long := mixer.long_rope):
        return [(mixer.rope, long.switch), (long.rope, context_length)]
    return [(mixer.rope, context_length)] if mixer.rope else []


def turning_pairs(mixer: Attention) -> int:
    """RoPE turns twice as many dimensions, at the start of each head."""
    return len(mixer.rope.frequencies) if mixer.rope else 0


def _table(wave: np.ufunc, rope: Rope, rows: int) -> NDArray[np.float32]:
    # The angle rounds to float32, as it did when the model was trained.
    angles = np.outer(np.arange(rows, dtype=np.float32), np.array(rope.frequencies, np.float32))
    table: NDArray[np.float32] = (wave(angles, dtype=np.float64) * rope.amplitude).astype("f4")
    return table


def rope_switches(architecture: Architecture) -> set[int]:
    return {one.long_rope.switch for one in architecture.attentions.values() if one.long_rope}


def rope_switch(architecture: Architecture) -> int | None:
    """`check_provider` refuses a model with more than one."""
    return min(rope_switches(architecture), default=None)


def is_long(tape: Tape, architecture: Architecture, lengths: ir.Value) -> ir.Value | None:
    """Which rows of these lengths are past the switch; None for a model without one."""
    switch = rope_switch(architecture)
    return tape.op("Greater", lengths, switch) if switch else None


def table_rows(
    tape: Tape, mixer: Attention, positions: ir.Value, long_rows: ir.Value | None
) -> ir.Value:
    """[batch, length] from positions of that shape and `long_rows` [batch]."""
    if mixer.long_rope is None:
        return positions
    is_long_column = tape.cast(tape.op("Unsqueeze", long_rows, [1]), ir.DataType.INT64)
    return tape.op("Add", positions, tape.op("Mul", is_long_column, mixer.long_rope.switch))


def growth_factors(growth: QueryGrowth, context_length: int) -> NDArray[np.float32]:
    """By position // period."""
    periods = np.arange(context_length // growth.period + 1)
    factors: NDArray[np.float32] = (1 + growth.rate * np.log1p(periods)).astype(np.float32)
    return factors


def query_factors(
    tape: Tape, growth: QueryGrowth, context_length: int, positions: ir.Value
) -> ir.Value:
    """One for each position. A table, since a Log node's bits may depend on a value's place."""
    factors = growth_factors(growth, context_length).astype(tape.float_type.numpy())
    return tape.op("Gather", factors, tape.op("Div", positions, growth.period))

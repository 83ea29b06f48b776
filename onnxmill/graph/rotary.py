"""The cos and sin tables, and the row of them that each token reads.

A LongRoPE model has one table for both regimes: `switch` short rows, then the long ones. An offset
per row then chooses the regime, so long and short rows can share a batch.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.families.architecture import Architecture, HeadLayout, Rope
from onnxmill.graph.tape import Tape

COS, SIN = "rotary.cos", "rotary.sin"


def rotary_tables(architecture: Architecture) -> dict[str, NDArray[np.float32]]:
    """Each is [rows, rotated dimensions / 2]."""
    length, layout = architecture.context_length, architecture.head_layout
    regimes = [(layout.rope, length)]
    if long := layout.long_rope:
        regimes = [(layout.rope, long.switch), (long.rope, length)]
    return {
        name: np.concatenate([_table(wave, rope, rows) for rope, rows in regimes])
        for name, wave in ((COS, np.cos), (SIN, np.sin))
    }


def _table(wave: np.ufunc, rope: Rope, rows: int) -> NDArray[np.float32]:
    # The angle rounds to float32, as it did when the model was trained.
    angles = np.outer(np.arange(rows, dtype=np.float32), np.array(rope.frequencies, np.float32))
    table: NDArray[np.float32] = (wave(angles, dtype=np.float64) * rope.amplitude).astype("f4")
    return table


def is_long(tape: Tape, layout: HeadLayout, lengths: ir.Value) -> ir.Value | None:
    """Which rows of these lengths are past the switch; None for a model without one."""
    long = layout.long_rope
    return tape.op("Greater", lengths, long.switch) if long else None


def table_rows(
    tape: Tape, layout: HeadLayout, positions: ir.Value, long_rows: ir.Value | None
) -> ir.Value:
    """[batch, length] from positions of that shape and `long_rows` [batch]."""
    if layout.long_rope is None:
        return positions
    is_long_column = tape.cast(tape.op("Unsqueeze", long_rows, [1]), ir.DataType.INT64)
    return tape.op("Add", positions, tape.op("Mul", is_long_column, layout.long_rope.switch))

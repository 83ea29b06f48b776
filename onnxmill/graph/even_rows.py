"""Gives every product an even number of rows, so that a row's bits do not depend on its batch.

On AVX2, `MatMulNBits` has a kernel of its own for a lone row, which sums in another order. It takes
a call's only row, and with several threads the one that is left over after blocks of 128.
"""

from dataclasses import replace

import onnx_ir as ir

from onnxmill.graph.decoder import Decoder


def logits_in_even_rows(decoder: Decoder, input_ids: ir.Value, wanted: ir.Value) -> ir.Value:
    """As `Decoder.logits`. Attention never sees the spare row."""
    tape = decoder.tape

    def length_and_pads(x: ir.Value) -> tuple[ir.Value, ir.Value]:
        length = tape.op("Shape", x)
        return length, tape.op("Concat", [0], tape.op("Mod", length, 2), axis=0)

    def padded(x: ir.Value, pads: ir.Value) -> ir.Value:
        return tape.op("Pad", x, pads, None, [0])

    token_ids = tape.op("Reshape", input_ids, [-1])
    tokens, token_pads = length_and_pads(token_ids)
    scored, wanted_pads = length_and_pads(wanted)

    def attend(layer: int, qkv: ir.Value) -> ir.Value:
        return padded(decoder.attention(layer, tape.op("Slice", qkv, [0], tokens)), token_pads)

    even = replace(decoder, attention=attend)
    logits = even.logits(padded(token_ids, token_pads), padded(wanted, wanted_pads))
    return tape.op("Slice", logits, [0], scored)

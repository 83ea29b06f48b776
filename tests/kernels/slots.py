"""Random layers with a state, and shuffled slots to run rows through them."""

from dataclasses import dataclass

import numpy as np

from onnxmill.kernels.nodes import Activation
from onnxmill.kernels.states import StateLayout
from tests.kernels.matrices import near_one, normal
from tests.kernels.paging import turns

_OTHERS = 16  # floats of other layers, on each side


@dataclass(frozen=True)
class StateLayer:
    operator: str
    fixed: dict  # the inputs and attributes that stay the same from call to call
    rows: list[dict]  # each row's other inputs, [tokens, width]
    floats: int

    @property
    def lengths(self):
        return [len(next(iter(row.values()))) for row in self.rows]

    def new_states(self):
        """Full of NaN, as a slot that another row has left may be. The first is never used."""
        return np.full((len(self.rows) + 1, self.floats + 2 * _OTHERS), np.nan, np.float32)

    def call(self, states, *chunks):
        """Each chunk is a row's number, its first position and the one past its last."""
        tokens = {
            name: np.concatenate([self.rows[row][name][start:end] for row, start, end in chunks])
            for name in self.rows[0]
        }
        return (self.fixed | tokens) | {
            "states": states,
            "chunks": np.int32([(end - start, start, 0, 0) for _, start, end in chunks]),
            "slots": np.int32([len(self.rows) - row for row, _, _ in chunks]),
            "offset": _OTHERS,
        }

    def run_in_turns(self, machine, cuts):
        """All the rows' results, end to end."""
        states, results = self.new_states(), [[] for _ in self.rows]
        for chunks in turns(dict(enumerate(self.lengths)), cuts):
            y = machine.run(self.operator, self.call(states, *chunks))
            for row, start, end in chunks:
                own, y = np.split(y, [end - start])
                results[row].append(own)
        others = np.delete(states, np.s_[_OTHERS:-_OTHERS], axis=1)
        assert np.isnan(others).all() and np.isnan(states[0]).all(), "another state was written"
        return np.concatenate([y for row in results for y in row])


def convolution(random, channels=21, taps=4, gated=False, bias=False, lengths=(19, 1, 5)):
    fixed = {"kernel": normal(random, taps, channels)}
    fixed |= {"gated": 1} if gated else {"activation": Activation.SILU}
    fixed |= {"bias": normal(random, channels)} if bias else {}
    rows = [{"x": normal(random, n, channels * (3 if gated else 1))} for n in lengths]
    floats = StateLayout({"0.convolution": (channels, taps - 1)}).floats
    return StateLayer("Convolution", fixed, rows, floats)


def delta_rule(random, heads=(2, 4), sizes=(10, 21), spread=1.0, lengths=(53, 1, 5)):
    """`heads` and `sizes` are the keys' and the values'. `spread` is that of the two gates."""
    fixed = {"key_heads": heads[0], "key_size": sizes[0], "epsilon": 1e-3}
    fixed |= {"decay_log": normal(random, heads[1]) - 2, "gain": near_one(random, sizes[1])}
    width = 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
    rows = [
        {"qkv": normal(random, n, width)}
        | {gate: spread * normal(random, n, heads[1]) for gate in ("strength", "decay")}
        for n in lengths
    ]
    floats = StateLayout({"0.recurrent": (heads[1], *sizes)}).floats
    return StateLayer("DeltaRule", fixed, rows, floats)

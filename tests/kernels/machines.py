"""What runs an operator: ONNX Runtime here, or the driver of `driver.py`.

A call is one dictionary of the operator's inputs and attributes.
"""

import os
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException

from onnxmill.graph.tape import Tape
from onnxmill.kernels.library import load_library
from onnxmill.kernels.weights import pack_weights
from tests.kernels.matrices import Matrix, write_matrices

INPUTS = {
    "LookUp": ("tokens", "weights"),
    "Linear": ("x", "weights", "gain", "bias", "balance", "up_balance", "residual"),
    "Experts": (
        *("x", "weights", "logits", "scales", "gain", "bias"),
        *("balance", "up_balance", "down_balance", "residual"),
    ),
    "AddNorm": ("x", "residual", "gain", "bias"),
    "PagedAttention": (
        *("qkv", "cache", "chunks", "pages", "cos", "sin"),
        *("gains", "steps", "query_norm", "key_norm", "value_norm", "sinks", "growth"),
    ),
    "Convolution": ("x", "states", "chunks", "slots", "kernel", "bias"),
    "DeltaRule": ("qkv", "states", "chunks", "slots", "strength", "decay", "decay_log", "gain"),
}


class Refused(Exception):
    """An operator's own error."""


class Machine:
    def run(self, operator, call):
        """A cache or the states are written in place."""
        attributes = self.packed(call)
        inputs = [attributes.pop(name, None) for name in INPUTS[operator]]
        return self.compute(operator, inputs, attributes)

    def packed(self, call):
        """The call with `weights`, and with an offset into them for each matrix."""
        matrices = {key: x for key, x in call.items() if isinstance(x, Matrix | list)}
        if not matrices:
            return dict(call)
        weights, offsets = self.pack(matrices)
        return call | offsets | {"weights": weights}


@dataclass(frozen=True)
class Runtime(Machine):
    target: str | None = None  # or the fastest
    threads: int = 1

    def pack(self, matrices):
        with tempfile.TemporaryDirectory() as folder:
            index = write_matrices(file := Path(folder, "weights.data"), matrices)
            packed = pack_weights(load_library(self.target), file, index, self.threads)
        return packed.data, packed.offsets

    def compute(self, operator, inputs, attributes):
        target = load_library(self.target).target_number
        attributes = {"target": target, "threads": self.threads} | attributes
        types = tuple(x if x is None else x.dtype.name for x in inputs)
        feed = {
            name: ort.OrtValue.ortvalue_from_numpy(x)
            for name, x in zip(INPUTS[operator], inputs, strict=True)
            if x is not None
        }
        try:
            session = _session(operator, types, tuple(attributes.items()), self.threads)
            return session.run(None, feed)[0]
        except (InvalidArgument, RuntimeException) as error:
            raise Refused(str(error)) from None


@lru_cache(1)
def _session(operator, types, attributes, threads):
    inputs = [
        dtype and ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)))
        for name, dtype in zip(INPUTS[operator], types, strict=True)
    ]
    tape, options = Tape(), ort.SessionOptions()
    y = tape.op(f"onnxmill.{operator}", *inputs, **dict(attributes))
    y.dtype = ir.DataType.FLOAT
    model = ir.to_proto(tape.model([x for x in inputs if x is not None], [y]))
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(load_library().path))
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def every_target():
    return [Runtime(target) for target in load_library().targets]


def assert_same_bits(got, wanted, context=""):
    """But for those of a NaN, which x86 and arm64 make differently."""
    bits = (np.where(np.isnan(y), np.float32("nan"), y).view(np.uint32) for y in (got, wanted))
    np.testing.assert_array_equal(*bits, err_msg=str(context))


def lacking(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)

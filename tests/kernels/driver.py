"""Builds `driver.c`, and talks to it."""

import struct
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxmill.kernels import build
from onnxmill.kernels.weights import Encoding
from tests.kernels.machines import Machine, Refused
from tests.kernels.matrices import members


def compile_driver(folder, triple, flags=()):
    """The objects to link: the driver's and the library's."""
    source, out = Path(__file__).with_name("driver.c"), folder / "driver.o"
    ours = ["-std=gnu23", "-O2", "-g0", "-mcpu=baseline", f"-I{build.SOURCES}"]
    build.zig(triple, *ours, *flags, "-c", source, "-o", out)
    return [out, *build.compile_objects(folder, triple, flags)]


@contextmanager
def drivers(*command):
    """One for each target that the CPU runs, by name. They share a process."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        pipe = _Pipe(process)
        listed = [(name.decode(), pipe.number()) for name in iter(pipe.blob, b"")]
        yield {name: Driver(pipe, i) for i, (name, runs) in enumerate(listed) if runs}
    assert process.returncode == 0  # A leak is only reported at the end.


@dataclass
class _Pipe:
    process: subprocess.Popen

    def send(self, *items):
        for item in items:
            if isinstance(item, str):
                item = item.encode() + b"\0"
            if isinstance(item, bytes):
                self.process.stdin.write(struct.pack("q", len(item)) + item)
            else:
                form = "f4x" if isinstance(item, float) else "q"
                self.process.stdin.write(struct.pack(form, item))
        self.process.stdin.flush()

    def number(self):
        data = self.process.stdout.read(8)
        assert data, f"The driver ended with status {self.process.wait()}. See its stderr."
        return struct.unpack("q", data)[0]

    def blob(self):
        return self.process.stdout.read(self.number())


@dataclass(frozen=True)
class Driver(Machine):
    pipe: _Pipe
    target: int
    threads: int = 3

    def pack(self, matrices):
        weights, offsets = bytearray(), {}
        for name, given in matrices.items():
            matrix, *_ = stack = members(given)
            kind = "BLOCKS" if matrix.block else "FLOAT" if matrix.bits == 32 else "INT"
            shape = (*matrix.weights.shape[::-1], matrix.block or 64, len(stack))
            keys = ("codes", "zeros", "scales", "units", "bias")
            parts = (one.parts.get(key) for one in stack for key in keys)
            encoding = Encoding[f"{kind}{matrix.bits}"]
            self.pipe.send("pack", self.target, encoding, *shape, *map(_bytes, parts))
            offsets[name] = len(weights)
            weights += self.pipe.blob()
        return np.frombuffer(weights, np.uint8), offsets

    def compute(self, operator, inputs, attributes):
        pipe = self.pipe
        pipe.send(operator, self.target, self.threads, len(inputs))
        for x in inputs:
            pipe.send(*((0, 0) if x is None else np.atleast_2d(x).shape), _bytes(x))
        pipe.send(len(attributes), *(item for pair in attributes.items() for item in pair))
        error, shape = pipe.blob(), (pipe.number(), pipe.number())
        y, cache = pipe.blob(), pipe.blob()
        if cache:
            inputs[1][:] = np.frombuffer(cache, inputs[1].dtype).reshape(inputs[1].shape)
        if error:
            raise Refused(error.decode())
        return np.frombuffer(y, np.float32).reshape(shape)


def _bytes(array):
    return b"" if array is None else array.tobytes()

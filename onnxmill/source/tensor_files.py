"""Where each tensor lies in a safetensors or `.bin` file, and reading rows from there."""

import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError, UnsupportedModelError

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
FP8_TYPES: dict[str, np.dtype[Any]] = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
READABLE_TYPES: dict[str, np.dtype[Any]] = {
    **FLOAT_TYPES,
    **FP8_TYPES,
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "U8": np.dtype(np.uint8),
}
_ELEMENT_TYPES = {"FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}
COPY_AGAIN = "Copy or download the model again."
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, EOFError)
_SAVE_AGAIN = "Load the model where you trust it and save it again as safetensors."
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, rows: range) -> NDArray[np.float32]:
        """These indices of the first axis, in an array that the caller may change."""


@dataclass(frozen=True)
class TensorInFile:
    path: Path
    offset: int
    element_type: str  # as safetensors spells it
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def end(self) -> int:
        """The offset just past the last element of a readable tensor."""
        itemsize = READABLE_TYPES[self.element_type].itemsize
        return self.offset + _span(self.shape, self.strides) * itemsize

    def at(self, index: int) -> Self:
        """One index of the first axis, as a tensor of its own."""
        offset = self.offset + index * self.strides[0] * READABLE_TYPES[self.element_type].itemsize
        return replace(self, offset=offset, shape=self.shape[1:], strides=self.strides[1:])

    def with_axes(self, count: int) -> Self:
        """With axes of size 1 appended."""
        ones = (1,) * (count - len(self.shape))
        return replace(self, shape=self.shape + ones, strides=self.strides + ones)

    def read(self, rows: range) -> NDArray[np.float32]:
        return self.read_stored(rows).astype(np.float32, order="C")

    def read_stored(self, rows: range) -> NDArray[Any]:
        # A plain read, since the pages of a memory map would count against the process.
        dtype = READABLE_TYPES[self.element_type]
        shape = (len(rows), *self.shape[1:])
        strides = (self.strides[0] * rows.step, *self.strides[1:])
        offset = self.offset + rows.start * self.strides[0] * dtype.itemsize
        with self.path.open("rb") as file:
            file.seek(offset)
            data = file.read(_span(shape, strides) * dtype.itemsize)
        return np.ndarray(shape, dtype, data, strides=[s * dtype.itemsize for s in strides])


def check_float(name: str, tensor: Tensor) -> None:
    if isinstance(tensor, TensorInFile) and tensor.element_type not in FLOAT_TYPES:
        raise UnsupportedModelError(
            f"{name} is stored as {tensor.element_type}, so the checkpoint looks quantized "
            "already. Export the original bf16, fp16 or fp32 model instead."
        )


def list_tensors(path: Path) -> dict[str, TensorInFile]:
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        return _checked(path, size, lambda: _list_torch_archive(path))
    with path.open("rb") as file:
        return list_streamed_tensors(file, path, size)


def list_streamed_tensors(file: IO[bytes], path: Path, size: int) -> dict[str, TensorInFile]:
    """Of a safetensors file, from its header alone."""
    return _checked(path, size, lambda: _list_safetensors(file, path))


def _checked(
    path: Path, size: int, listing: Callable[[], dict[str, TensorInFile]]
) -> dict[str, TensorInFile]:
    try:
        tensors = listing()
        if any(t.element_type in READABLE_TYPES and t.end > size for t in tensors.values()):
            raise ValueError("it is cut short")
    except (*MALFORMED, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise BadInputError(f"{path.name} is damaged ({error}). {COPY_AGAIN}") from None
    return tensors


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _list_safetensors(file: IO[bytes], path: Path) -> dict[str, TensorInFile]:
    prefix = file.read(8)
    if prefix == b"version ":
        raise BadInputError(f"{path.name} is a Git LFS pointer. Run `git lfs pull` first.")
    header_size = int.from_bytes(prefix, "little")
    if header_size > _MAX_HEADER_BYTES:
        raise ValueError("it has no safetensors header")
    header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    return {
        name: TensorInFile(
            path,
            offset=8 + header_size + entry["data_offsets"][0],
            element_type=entry["dtype"],
            shape=tuple(entry["shape"]),
            strides=_contiguous_strides(tuple(entry["shape"])),
        )
        for name, entry in header.items()
    }


@dataclass(frozen=True)
class _Storage:
    path: Path
    offset: int
    element_type: str


def _list_torch_archive(path: Path) -> dict[str, TensorInFile]:
    """Without torch, and without running anything in the file."""
    if not zipfile.is_zipfile(path):
        raise BadInputError(f"{path.name} is cut short, or older than PyTorch 1.6. {_SAVE_AGAIN}")
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(pickles) != 1:
            raise ValueError("it is not a PyTorch archive")
        with archive.open(pickles[0]) as stream:
            root = pickles[0].removesuffix("/data.pkl")
            state = _TensorUnpickler(stream, path, archive, root).load()
    if not isinstance(state, dict) or not all(isinstance(t, TensorInFile) for t in state.values()):
        raise BadInputError(f"{path.name} is not a plain table of tensors. {_SAVE_AGAIN}")
    return dict(state)


class _TensorUnpickler(pickle.Unpickler):
    """Resolves the few names that a state dict needs to stand-ins, and refuses every other."""

    def __init__(self, stream: IO[bytes], path: Path, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(stream)
        self._path, self._archive, self._root = path, archive, root

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return _locate_tensor
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.endswith("Storage"):
                return _ELEMENT_TYPES.get(name, name.removesuffix("Storage"))
        raise BadInputError(
            f"{self._path.name} would run {module}.{name} as it loads, so it was not opened. "
            + _SAVE_AGAIN
        )

    def persistent_load(self, pid: Any) -> _Storage:
        _, element_type, key, _device, _size = pid
        entry = self._archive.getinfo(f"{self._root}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise BadInputError(f"{self._path.name} has been recompressed. {_SAVE_AGAIN}")
        # An entry's bytes follow a 30-byte header, its name and a padding field.
        with self._path.open("rb") as file:
            file.seek(entry.header_offset + 26)
            name_length, padding = struct.unpack("<HH", file.read(4))
        return _Storage(self._path, entry.header_offset + 30 + name_length + padding, element_type)


def _locate_tensor(
    storage: _Storage, first: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> TensorInFile:
    dtype = FLOAT_TYPES.get(storage.element_type)
    offset = storage.offset + (0 if dtype is None else first * dtype.itemsize)
    return TensorInFile(storage.path, offset, storage.element_type, tuple(shape), tuple(strides))

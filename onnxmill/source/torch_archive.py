"""Lists the tensors of a `.bin` file without torch, and without running anything in it."""

import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onnxmill.errors import BadInputError
from onnxmill.source.tensor_file import FLOAT_TYPES, TensorInFile

_ELEMENT_TYPES = {"FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}
_SAVE_AGAIN = "Load the model where you trust it and save it again as safetensors."


@dataclass(frozen=True)
class _Storage:
    path: Path
    offset: int
    element_type: str


def list_tensors(path: Path) -> dict[str, TensorInFile]:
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

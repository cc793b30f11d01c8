"""The tensor files of one launch of a command: row-major with no padding, whatever the case's strides."""

from pathlib import Path

import numpy as np

from ulpwatch.backends.arrays import input_names, store, view
from ulpwatch.backends.base import Call
from ulpwatch.errors import InputError, NoVerdictError
from ulpwatch.tensors.dtypes import Array, is_numpy_dtype
from ulpwatch.tensors.files import read_tensor
from ulpwatch.tensors.layout import TensorType


class TensorFiles:
    """An output has a file of its own even if it aliases an input, so that writing nothing is noticed."""

    def __init__(self, call: Call, folder: Path, raw: bool) -> None:
        self._call = call
        self._raw = raw
        self.paths = {name: str(folder / f"{name}.{'bin' if raw else 'npy'}") for name in call.buffers}

    def write_inputs(self) -> None:
        for name in input_names(self._call):
            tensor = view(self._call, name).copy()
            if self._raw:
                Path(self.paths[name]).write_bytes(tensor.tobytes())
            else:
                # NumPy cannot read back the header that it writes for float8_e5m2.
                np.save(self.paths[name], tensor.view("V1") if "float8" in tensor.dtype.name else tensor)

    def read_back(self) -> None:
        """Reads the outputs, and the inputs too so that a change is seen. A deleted input is no error."""
        remaining = [name for name in input_names(self._call) if Path(self.paths[name]).exists()]
        for name in [*remaining, *self._call.outputs]:
            path = Path(self.paths[name])
            if not path.is_file():
                raise NoVerdictError("crash", f"the command did not write {path.name}")
            try:
                tensor = self._read(path, TensorType.of(view(self._call, name)))
            except (InputError, OSError) as error:
                raise NoVerdictError("crash", f"cannot read the command's {path.name}: {error}") from None
            store(self._call, name, tensor, f"the command's {path.name} holds")

    def _read(self, path: Path, wanted: TensorType) -> Array:
        if not self._raw:
            return read_tensor(path, None if is_numpy_dtype(wanted.dtype) else wanted.dtype.name, None)
        # The format is not sniffed, since raw values may happen to look like a header.
        if (size := path.stat().st_size) != wanted.nbytes:
            raise InputError(f"{wanted} takes {wanted.nbytes} bytes, but it holds {size}")
        return np.frombuffer(path.read_bytes(), wanted.dtype).reshape(wanted.shape)

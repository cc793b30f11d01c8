"""What the port's modules took and gave. The tensors wait on disk, since a model has too many for memory."""

import hashlib
import mmap
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpwatch.error_model.hardware import Hardware
from ulpwatch.errors import InputError
from ulpwatch.tensors.convert import as_array, as_torch
from ulpwatch.tensors.dtypes import Array, DType, Shape, is_integer

# Smaller tensors stay in memory.
_STORED_FROM_BYTES = 2**14


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor of the port. Those with the same bits are one object."""

    shape: Shape
    dtype: DType
    # Gives a new, private mapping or copy of the bytes each time.
    _read: Callable[[], Array]

    @property
    def is_float(self) -> bool:
        return not is_integer(self.dtype)

    def array(self) -> Array:
        return self._read().view(self.dtype).reshape(self.shape)

    def tensor(self) -> Tensor:
        if 0 in self.shape:
            return as_torch(self.array())
        return torch.from_numpy(self._read()).view(getattr(torch, self.dtype.name)).reshape(self.shape)


class TensorStore:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="ulpwatch-")  # noqa: SIM115
        self._known: dict[tuple[bytes, DType, Shape], Stored] = {}
        self._whole: Array | None = None

    def seal(self) -> None:
        """From now on all reads share one mapping, since each mapping holds a file descriptor open."""
        if self._file.tell():
            self._whole = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def close(self) -> None:
        """Arrays that were already read stay valid."""
        self._file.close()

    def keep(self, tensor: object) -> Stored:
        # By content, since a kernel that writes in place need not tell PyTorch.
        values = as_array(tensor)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        key = hashlib.sha256(data.data).digest(), values.dtype, values.shape
        if key not in self._known:
            read = data.copy().copy if data.size < _STORED_FROM_BYTES else self._written(data)
            self._known[key] = Stored(values.shape, values.dtype, read)
        return self._known[key]

    def keep_all(self, tensors: Mapping[str, Any]) -> dict[str, Stored]:
        """Leaves out what is no dense tensor of numbers. Its module is then checked with its parent."""
        kept = {}
        for path, tensor in tensors.items():
            if isinstance(tensor, Tensor) and not tensor.is_nested and tensor.layout == torch.strided:
                try:
                    kept[path] = self.keep(tensor)
                except InputError:
                    continue
        return kept

    def _written(self, data: Array) -> Callable[[], Array]:
        page, size = mmap.ALLOCATIONGRANULARITY, data.size
        start = self._file.seek(-(-self._file.tell() // page) * page)
        self._file.write(data.data)
        self._file.flush()

        def read() -> Array:
            if self._whole is not None:
                return self._whole[start : start + size]
            return np.frombuffer(
                mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_COPY, offset=start), np.uint8
            )

        return read


@dataclass(eq=False)
class PortCall:
    """One call of one of the port's modules. Tensors are keyed by their paths."""

    outputs: dict[str, Stored]
    arguments: dict[str, Stored] = field(default_factory=dict)
    # The names of the arguments, in the order in which they were passed.
    names: list[str] = field(default_factory=list)
    scalars: dict[str, Any] = field(default_factory=dict)
    # The arguments as the call left them, and the module's buffers.
    after: dict[str, Stored] = field(default_factory=dict)
    buffers: dict[str, Stored] = field(default_factory=dict)
    # The integers in the arguments that it left, such as a cache's length.
    counters: dict[str, int] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    parent: "PortCall | None" = field(default=None, repr=False)
    children: list["PortCall"] = field(default_factory=list)
    # For each floating-point argument and output, its gradient, or None if autograd does not follow it.
    argument_gradients: dict[str, Stored | None] = field(default_factory=dict)
    output_gradients: dict[str, Stored | None] = field(default_factory=dict)
    # What the call's own code adds to each parameter's gradient, by the parameter's `id`.
    weight_gradients: dict[int, Stored] = field(default_factory=dict)


@dataclass
class Recording:
    """One run of the port. Modules and weights have the reference's names, and the root's is ""."""

    # A dump may leave out some of a module's calls.
    calls: dict[str, list[PortCall | None]]
    # The dtype of most of its computation.
    dtype: torch.dtype
    # Whether a module may have passed on more digits than were recorded, as fused kernels do.
    is_inexact: bool = False
    hardware: Hardware | None = None
    modules: dict[str, torch.nn.Module] = field(default_factory=dict)
    # The parameters whose gradients were recorded, by their names in the port.
    parameters: dict[str, Tensor] = field(default_factory=dict)
    # Each one's whole gradient before and after its hooks, by its `id`.
    totals: dict[int, tuple[Stored, Stored]] = field(default_factory=dict)
    # The buffers that the run changed.
    state: set[str] = field(default_factory=set)
    # The outputs of a run without hooks, which can change how a model is compiled or fused.
    unobserved: dict[str, Stored] = field(default_factory=dict)
    # The shapes of the dumps that fit no tensor of the reference.
    strays: dict[str, Shape] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)


def renamed(name: str, names: Mapping[str, str]) -> tuple[str, bool]:
    """A port's module name as the reference's, and whether `names` has that very module."""
    parts = name.split(".") if name else []
    for length in range(len(parts), -1, -1):
        if (prefix := ".".join(parts[:length])) in names:
            return ".".join(filter(None, [names[prefix], *parts[length:]])), length == len(parts)
    return name, False


def by_reference_name(own: list[str], names: Mapping[str, str]) -> dict[str, str]:
    """The port's name for each of the reference's. Where two meet, the one that `names` states wins."""
    pairs = sorted(((*renamed(name, names), name) for name in own), key=lambda pair: pair[1])
    return {theirs: name for theirs, _, name in pairs}

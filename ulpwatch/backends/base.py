"""The interface of a backend, with helpers to validate a kernel's keys and to pass its arguments.

Every kernel's process imports this, so it must stay light. Validation imports no vendor's package, since the
API's host may lack it.
"""

import ctypes
import mmap
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

from ulpwatch.errors import InputError, NoVerdictError, unknown
from ulpwatch.jsonable import Json

# Where a backend keeps compiled code, relative to the kernel's working folder.
BUILD_FOLDER = "build"

# The C type of each scalar in a kernel's `args`.
SCALAR_TYPES: dict[str, Any] = {
    "int32": ctypes.c_int32,
    "int64": ctypes.c_int64,
    "uint32": ctypes.c_uint32,
    "uint64": ctypes.c_uint64,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}


class Buffer(NamedTuple):
    """A tensor in the shared file. `start` and `stop` bound its guard zones; offsets are in bytes."""

    start: int
    offset: int
    stop: int
    dtype: str
    shape: list[int]
    byte_strides: list[int]

    @property
    def last_offset(self) -> int:
        """Where the tensor's last element starts."""
        pairs = zip(self.shape, self.byte_strides, strict=True)
        return self.offset + sum(max(size - 1, 0) * stride for size, stride in pairs)


class Call(NamedTuple):
    """One launch. What the kernel leaves in `memory` is judged: outputs, inputs and guard zones alike."""

    memory: mmap.mmap
    # Inputs and outputs. An output that aliases an input is the same buffer under a second name.
    buffers: dict[str, Buffer]
    outputs: list[str]
    # [type, value] pairs. A `pointer` has a buffer's name. A type that ends in [] has a list of values.
    arguments: list[tuple[str, Any]]
    # The dims, and the op's parameters with their defaults.
    scalars: Json
    op: str | None
    # The kernel's keys that the backend lists in `sizes`, evaluated.
    sizes: dict[str, list[int]]
    # A case's own reference may return any dtype that the output's buffer can hold.
    is_reference: bool
    # With `backward`: the inputs whose gradients are outputs ("of"), the outputs whose upstream gradients are
    # inputs ("outputs"), and how autograd is to lay those out ("layout").
    backward: Json | None = None
    # What is asked of a traced reference. See `python_reference`.
    request: Json | None = None

    def without_gradients(self) -> "Call":
        """The call of the forward pass alone."""
        names = {f"grad_{name}" for key in ("of", "outputs") for name in (self.backward or {}).get(key, ())}
        buffers = {name: buffer for name, buffer in self.buffers.items() if name not in names}
        return self._replace(
            buffers=buffers, outputs=[x for x in self.outputs if x in buffers], backward=None
        )


class Loaded(NamedTuple):
    """A kernel that is ready to launch."""

    # Raises NoVerdictError, or UnsupportedError for an op or dtype that the backend declines.
    launch: Callable[[Call], None]
    # The device, driver, compiler, flags and whatever else decided the numbers.
    environment: dict[str, str]
    # Whether the kernel writes to the guarded buffer itself, as opposed to returning its result.
    # It is a function where that depends on the outputs' names.
    writes_output: bool | Callable[[Call], bool] = True


class Device(NamedTuple):
    """A probe's result for one route, which is a kind of device. A worker takes cases of routes that work."""

    route: str
    works: bool
    # The device and its software, or why it does not work.
    detail: str


class Backend(NamedTuple):
    """How to validate, load and probe one kind of kernel. `load` and `probe` run in a child process."""

    name: str
    # The keys of a kernel that this backend needs, and those that it also accepts.
    required: tuple[str, ...]
    optional: tuple[str, ...]
    # Takes the kernel's keys and the case's dtype, and may build in the current folder.
    load: Callable[[Json, str], Loaded]
    # Runs a trial kernel on each device, since one that is listed may still not work. It may raise.
    probe: Callable[[], Iterable[Device]]
    # Which of the probe's routes a kernel needs. By default it is the backend's name.
    route: Callable[[Json], str] | None = None
    # Raises InputError for a bad value among the kernel's keys.
    check: Callable[[Json], None] | None = None
    # The keys that hold lists of integer expressions, such as a grid.
    sizes: tuple[str, ...] = ()
    # Takes the kernel's keys, the op's name and the inputs. Returns the inputs as the kernel really
    # multiplies them, such as after quantisation, for the reference. It runs outside the child.
    operands: Callable[[Json, str | None, dict[str, Any]], dict[str, Any]] | None = None
    # Whether kernels work on `Call.memory` itself and not on a copy. Guard pages need this.
    in_host_memory: bool = False
    # Whether `load` compiles into BUILD_FOLDER, and uses what an earlier load of the run left there.
    compiles: bool = False
    # How its source refers to other files, if it takes a project. See `project`.
    language: Literal["c", "python"] | None = None
    # Whether a kernel's process loads the project's shared objects, and so needs those that they need.
    loads_shared_objects: bool = False


def check_choice(kernel: Json, key: str, choices: Collection[str]) -> None:
    if key in kernel and not (isinstance(kernel[key], str) and kernel[key].lower() in choices):
        raise InputError(unknown(key, kernel[key], choices), key)


def check_text(kernel: Json, key: str, pattern: str, description: str) -> None:
    if key in kernel and not (isinstance(kernel[key], str) and re.fullmatch(pattern, kernel[key])):
        raise InputError(f"expected {description}, got {kernel[key]!r:.80}", key)


def check_entry(kernel: Json) -> None:
    check_text(kernel, "entry", r"[A-Za-z_][A-Za-z0-9_]{0,99}", "a name of letters, digits and underscores")


def check_axes(kernel: Json, key: str, most: int) -> None:
    """Requires 1 to `most` sizes under `key`, if the kernel has that key."""
    if key in kernel and not 1 <= len(as_list(kernel[key])) <= most:
        expected = "one size" if most == 1 else f"1 to {most} sizes"
        raise InputError(f"expected {expected}, got {len(kernel[key])}", key)


def as_list(value: object) -> list[Any]:
    """Wraps a single value in a list, since a suite may write one size without brackets."""
    return value if isinstance(value, list) else [value]


def c_values(call: Call, address_of: Callable[[str], int]) -> list[Any]:
    """A call's arguments as ctypes values. `address_of` gives the address of a buffer by name."""

    def c_value(kind: str, value: Any) -> Any:
        if kind == "pointer[]":
            return (ctypes.c_void_p * len(value))(*map(address_of, value))
        if kind.endswith("[]"):
            return (SCALAR_TYPES[kind.removesuffix("[]")] * len(value))(*value)
        return ctypes.c_void_p(address_of(value)) if kind == "pointer" else SCALAR_TYPES[kind](value)

    return [c_value(kind, value) for kind, value in call.arguments]


def refuse_arrays(call: Call, backend: str) -> None:
    for number, (kind, _) in enumerate(call.arguments):
        if kind.endswith("[]"):
            message = f"args[{number}] is an array, which the {backend} backend cannot pass; only c can"
            raise NoVerdictError("input", message)

"""What a backend is. Its `load` runs in the kernel's process, which imports no more than it must."""

import mmap
from collections.abc import Callable
from typing import NamedTuple

from ulpwatch.jsonable import Json


class Buffer(NamedTuple):
    """A tensor in the shared file. `start` and `stop` bound its guard zones; offsets are in bytes."""

    start: int
    offset: int
    stop: int
    dtype: str
    shape: list[int]
    byte_strides: list[int]


class Call(NamedTuple):
    """One launch. `arguments` are [type, value] pairs, where a `pointer` has a buffer's name as its value."""

    memory: mmap.mmap
    buffers: dict[str, Buffer]
    arguments: list[tuple[str, str | float]]
    scalars: Json


class Loaded(NamedTuple):
    launch: Callable[[Call], None]
    # The compiler, its flags and whatever else decided the numbers.
    environment: dict[str, str]
    # Whether the kernel writes to the guarded buffer itself, as opposed to returning its result.
    writes_output: bool = True


class Backend(NamedTuple):
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    # Takes the kernel's keys and the case's dtype, and may build in the current folder.
    load: Callable[[Json, str], Loaded]

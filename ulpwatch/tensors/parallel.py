"""Evaluates long element-wise formulas on large arrays in cache-sized pieces, on threads."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ulpwatch.tensors.arrays import asarray, is_working_on_device
from ulpwatch.tensors.dtypes import Array, Shape
from ulpwatch.tensors.layout import row_major_pieces

T = TypeVar("T")
R = TypeVar("R")
# Selects the current piece from any array or number that broadcasts to the whole shape.
Slicer = Callable[[Array | float], Array]

THREADS = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
PIECE_ELEMENTS = 2**16
# A smaller array stays in the cache, and is finished before threads would have started.
SPLIT_FROM_ELEMENTS = 2**19


def keep_freed_memory() -> None:
    """Saves each piece from faulting its temporaries in again, which can triple the time.

    glibc returns free memory to the system once there is twice as much as the largest allocation freed.
    """
    np.empty(2**23, np.uint8)


def parallel_map(work: Callable[[T], R], items: Iterable[T], elements: int) -> list[R]:
    """Maps `work` over `items`, on threads if there are enough `elements` in all.

    The threads keep the caller's `np.errstate`.
    """
    if elements < SPLIT_FROM_ELEMENTS or is_working_on_device():
        return list(map(work, items))
    keep_freed_memory()
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(np.errstate(**np.geterr())(work), items))


def map_pieces(shape: Shape, formula: Callable[[Slicer], Mapping[str, Array | float]]) -> dict[str, Array]:
    """Evaluates `formula` piece by piece, and returns its real results by name.

    The formula passes each of its operands through the slicer. Each result broadcasts to `shape`.
    """
    if math.prod(shape) < SPLIT_FROM_ELEMENTS or is_working_on_device():
        return {name: asarray(values) for name, values in formula(asarray).items()}
    results: dict[str, Array] = {}

    def fill(index: tuple[int | slice, ...]) -> None:
        def cut(whole: Array | float) -> Array:
            array = asarray(whole)
            if not array.ndim:
                return array
            return (array if array.shape == shape else np.broadcast_to(array, shape))[index]

        for name, values in formula(cut).items():
            if name not in results:
                results[name] = np.empty(shape)
            results[name][index] = values

    first, *others = (index for _, index in row_major_pieces(shape, PIECE_ELEMENTS))
    fill(first)
    parallel_map(fill, others, math.prod(shape))
    return results

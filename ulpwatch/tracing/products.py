"""Remembers the large matrix products of a function's exact run, so that later runs compute less of them."""

from typing import NamedTuple

import numpy as np

from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.layout import row_major_pieces
from ulpwatch.tensors.parallel import PIECE_ELEMENTS, parallel_map
from ulpwatch.tracing.steps import FLOAT64, Kind, Step, Visit

# With fewer multiplications for each element that it reads or writes, a product is cheaper than the checks.
_LEAST_INTENSITY = 64
# Products of such values, and any sum of them, stay clear of float32's limits.
_SMALLEST, _LARGEST = 2.0**-60, 2.0**40
# The last bits of a float64, which hold float32's error in the product of float32's noise.
_UNSURE_BITS = 16
# Float32's error in a long sum may be this share of it.
_LEAST_REMAINDER = 2.0**-16


class _Product(NamedTuple):
    # In float32 where that changes no value.
    operands: list[Array]
    result: Array


class Products:
    """Holds at most `room` bytes. The first products get them."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._known: dict[Visit, _Product] = {}

    def remember(self, visit: Visit, step: Step, result: Array) -> None:
        arguments = step.arguments
        # Noise reaches both operands of any other product, and then nothing can be saved.
        if not _are_plain(arguments) or not any(x.raw for x in step.operands):
            return
        elements = sum(x.size for x in (*arguments, result))
        if result.size * arguments[0].shape[-1] <= _LEAST_INTENSITY * elements or 4 * elements > self._room:
            return
        operands = list(map(_compact_copy, arguments))
        if (size := sum(x.nbytes for x in (*operands, result))) <= self._room:
            self._room -= size
            self._known[visit] = _Product(operands, result.copy("K"))

    def recall(self, visit: Visit, step: Step, arguments: list[Array], roughly: bool = False) -> Array | None:
        """The product of these operands, which must not be written to, or None if it must be computed.

        With `roughly`, one operand may differ from the exact run's. The effect of that has float32's digits.
        """
        known = self._known.get(visit)
        if known is None or step.kind is not Kind.MATMUL or not _are_plain(arguments):
            return None
        pairs = list(zip(arguments, known.operands, strict=True))
        if any(x.shape != old.shape for x, old in pairs):
            return None
        changed = [number for number, (x, old) in enumerate(pairs) if not _equal(x, old)]
        if not changed:
            return known.result
        if not roughly or len(changed) > 1 or known.operands[1 - changed[0]].dtype == FLOAT64:
            return None
        if (change := _float32_difference(*pairs[changed[0]])) is None:
            return None
        a, b = known.operands
        return _corrected(known.result, a @ change if changed[0] else change @ b)


def _corrected(exact: Array, correction: Array) -> Array | None:
    """None if the correction cancels a result, as when a row underflows. Only its error would be left."""
    result = np.empty(exact.shape)

    def is_sound(index: tuple[int | slice, ...]) -> bool:
        piece = np.add(exact[index], correction[index], out=result[index])
        # Rows that rounding has made equal must give equal results, since only those err equally.
        bits = piece.view(np.int64)
        bits += 2 ** (_UNSURE_BITS - 1)
        bits &= -(2**_UNSURE_BITS)
        return not (np.abs(piece) < _LEAST_REMAINDER * np.abs(exact[index])).any()

    return result if all(parallel_map(is_sound, _pieces(result), result.size)) else None


def _float32_difference(values: Array, old: Array) -> Array | None:
    """None if any element is too large or too small to be multiplied in float32."""
    difference = np.empty_like(values, np.float32)

    def is_safe(index: tuple[int | slice, ...]) -> bool:
        sizes = np.abs(np.subtract(values[index], old[index], out=difference[index]))
        if not sizes.max() <= _LARGEST:
            return False
        return bool(sizes.min() >= _SMALLEST or ((sizes >= _SMALLEST) | (values[index] == old[index])).all())

    return difference if all(parallel_map(is_safe, _pieces(values), values.size)) else None


def _compact_copy(values: Array) -> Array:
    single = _float32_difference(values, np.broadcast_to(0.0, values.shape))
    return single if single is not None and _equal(values, single) else values.copy("K")


def _equal(values: Array, old: Array) -> bool:
    def is_equal(index: tuple[int | slice, ...]) -> bool:
        return bool((values[index] == old[index]).all())

    first, *others = _pieces(values)
    return is_equal(first) and all(parallel_map(is_equal, others, values.size))


def _pieces(values: Array) -> list[tuple[int | slice, ...]]:
    return [index for _, index in row_major_pieces(values.shape, 2 * PIECE_ELEMENTS)]


def _are_plain(arguments: list[Array]) -> bool:
    return all(type(x) is np.ndarray and x.dtype == FLOAT64 for x in arguments)

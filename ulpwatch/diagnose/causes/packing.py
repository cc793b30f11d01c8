"""Elements of 4 bits that were packed one way and read another."""

from collections.abc import Iterator

import numpy as np

from ulpwatch.diagnose.failure import Failure
from ulpwatch.diagnose.wording import finding
from ulpwatch.ops.block_formats import AWQ_NIBBLES, reordered
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, bits_of, dtype_of, widen
from ulpwatch.tensors.rounding import round_to

# The largest tensor that is rearranged whole.
LARGEST_REPACKED = 2**25
# ggml keeps the first half of each block of this size in the low nibbles, and the second in the high ones.
_SPLIT_BLOCK = 32
_FEWEST_WRONG = 8


def repackings(values: Array, names: dict[int, str]) -> Iterator[tuple[str, Array]]:
    """The values under each usual mistake, in words. `names` has the axes that they may be packed along."""
    if bits_of(dtype_of(values)) != 4 or values.size > LARGEST_REPACKED:
        return
    for axis, name in names.items():
        for words, order in nibble_orders(values.shape[axis]):
            yield f"{words}, along {name}", reordered(values, order, axis)
    if values.ndim < 2:
        return
    for axis, other in ((-1, -2), (-2, -1)):
        words = f"its nibbles on the wrong axis: packed along {names[axis]} but unpacked along {names[other]}"
        for count in (2, 8):
            if not (values.shape[axis] % count or values.shape[other] % count):
                yield words, _across(values, axis, count)
                yield words, _across(values.mT, other, count).mT


def nibble_orders(length: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each mistaken order of a run of elements, with its inverse."""
    if length >= 2:
        yield "the two nibbles of each byte swapped", (1, 0)
    if length >= 8:
        yield "the eight nibbles of each 32-bit word in reverse", tuple(range(7, -1, -1))
        for order in (AWQ_NIBBLES, tuple(np.argsort(AWQ_NIBBLES).tolist())):
            yield "AWQ's order of the nibbles in a 32-bit word confused with the plain one", order
    for span in (
        x for x in dict.fromkeys((_SPLIT_BLOCK, 64, 128, length)) if 4 <= x <= length and x % 2 == 0
    ):
        halves = np.arange(span).reshape(2, -1).T.ravel()
        for order in (tuple(halves.tolist()), tuple(np.argsort(halves).tolist())):
            yield (
                f"low and high nibbles as the two halves of each {span:,} elements, not as neighbours",
                order,
            )


def find_repacked(failure: Failure) -> Finding | None:
    """Finds a 4-bit output that holds its reference, but packed otherwise."""
    elements, actual = failure.elements, failure.actual
    if bits_of(elements.dtype) != 4 or failure.index is not None or elements.wrong.sum() < _FEWEST_WRONG:
        return None
    if actual.size > LARGEST_REPACKED:
        return None
    index = np.unravel_index(elements.numbers, actual.shape)
    expected = round_to(failure.reference.expected, elements.dtype)
    for words, other in repackings(expected, axis_names(actual.ndim)):
        matches = widen(other[index]) == elements.actual
        if matches.mean() >= 0.98 and matches[elements.wrong].mean() >= 0.98:
            sample_size = None if len(elements) == actual.size else len(elements)
            return finding("packing", f"the output is the reference with {words}", sample_size)
    return None


def axis_names(rank: int) -> dict[int, str]:
    return {axis: f"axis {rank + axis}" for axis in (-1, -2)[:rank]}


def _across(values: Array, axis: int, count: int) -> Array:
    """Packs `count` elements to a word along `axis`, and unpacks the row-major words along the other."""
    *batch, rows, columns = values.shape
    if axis == -1:
        return values.reshape(*batch, rows // count, columns, count).mT.reshape(values.shape)
    return values.reshape(*batch, rows // count, count, columns).mT.reshape(values.shape)

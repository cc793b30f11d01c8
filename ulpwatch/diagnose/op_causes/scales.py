"""Hypotheses for scaled_matmul: an operand unpacked wrongly, or given the wrong scales or zero points."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.causes.packing import LARGEST_REPACKED, nibble_orders, repackings
from ulpwatch.diagnose.hypothesis import FITTED_COST, Hypothesis, least_squares_slope
from ulpwatch.diagnose.op_slice import OpSlice, select_elements
from ulpwatch.diagnose.wording import format_number
from ulpwatch.ops.block_formats import (
    Block,
    Quantised,
    as_scales,
    grid_of,
    reordered,
    swizzled_places,
    swizzled_size,
)
from ulpwatch.ops.scaled_matmul import K_AXES, ScaledMatmul
from ulpwatch.reference import OpCall
from ulpwatch.tensors.dtypes import (
    DTYPES,
    Array,
    Tensors,
    bits_of,
    dtype_of,
    integer_range,
    is_integer,
    widen,
)

_AXIS_NAMES = {"a": {-1: "K", -2: "M"}, "b": {-2: "K", -1: "N"}}
_PROBES = 8
_SHIFTS = {
    1: "one block along {}, to the next block's",
    -1: "one block along {}, to the previous block's",
    2: "two blocks along {}, to a later block's",
    -2: "two blocks along {}, to an earlier block's",
}
_SWIZZLE = "swizzled in tiles of 128 x 4"


class _Mistake(NamedTuple):
    """A hypothesis before its prediction is made. `params` and `inputs` replace those of the op."""

    cause: str
    words: str
    cost: float
    inputs: Tensors
    params: Mapping[str, Block] = {}


def scale_hypotheses(op_slice: OpSlice, stored: OpCall | None) -> Iterator[Hypothesis]:
    """`stored` is the call before its inputs were decoded."""
    op, inputs = op_slice.whole
    if not isinstance(op, ScaledMatmul) or stored is None:
        return
    # There are hundreds, so each is first tried on a few of the elements that are furthest off.
    numbers = op_slice.elements.numbers[np.argsort(op_slice.elements.excess)[-_PROBES:]]
    shape = op_slice.failure.shape
    probes = replace(
        op_slice, numbers=numbers, cut=partial(select_elements, np.unravel_index(numbers, shape), shape)
    )
    for mistake in chain(_mistakes(op, inputs, stored), _fitted_zeros(op_slice, op)):
        other = op.model_copy(update=mistake.params)
        left = np.abs(probes.predict_whole(other, **mistake.inputs) - probes.elements.actual)
        if np.mean(left < probes.elements.block.error) > 0.5:
            prediction = op_slice.predict_whole(other, **mistake.inputs)
            yield Hypothesis(mistake.cause, f"the output matches {mistake.words}", prediction, mistake.cost)


def _mistakes(op: ScaledMatmul, inputs: Tensors, stored: OpCall) -> Iterator[_Mistake]:
    both_packed = all(bits_of(dtype_of(inputs[name])) == 4 for name in op.inputs)
    for name in op.inputs:
        operand, axes = op.operand(name, inputs), _AXIS_NAMES[name]
        scale_name, zero_name = f"{name}_scale", f"{name}_zero"
        for words, values in repackings(operand.values, axes):
            # To reorder one operand along K within its blocks is to reorder the other the opposite way.
            subject = "a or b" if both_packed and words.endswith(", along K") else name
            yield _Mistake("packing", f"{subject} read with {words}", 2, {name: values})
        for words, values in _other_nibbles(operand.values, name, stored):
            yield _Mistake("packing", f"{name} read with {words}", 3, {name: values})
        for words, values, zero in _other_signs(operand):
            yield _Mistake("zero_point", f"{name} {words}", 1, {name: values, zero_name: zero})
        if operand.scale is not None:
            scale = widen(operand.scale)
            for words, other, cost in (*wrong_scales(scale, axes), *_swizzles(name, scale, stored)):
                yield _Mistake("scale", f"{scale_name} {words}", cost, {scale_name: other})
        if operand.zero is None:
            continue
        for words, other, cost in _wrong_zeros(operand, axes):
            yield _Mistake("zero_point", f"{zero_name} {words}", cost, {zero_name: other})
        # `_other_blocks` moves the scales and the zero points together.
        for key in (x for x in (scale_name, zero_name) if x in inputs):
            halved = inputs[key].take(np.arange(inputs[key].shape[K_AXES[name]]) // 2, K_AXES[name])
            cause = "scale" if key == scale_name else "zero_point"
            yield _Mistake(cause, f"{key} spread over blocks twice as long along K", 4, {key: halved})
        if operand.scale is not None and operand.scale.shape == operand.zero.shape:
            pairs = zip(misplaced(operand.scale, axes), misplaced(operand.zero, axes), strict=True)
            for (words, scales), (_, zeros) in pairs:
                changed = {scale_name: scales, zero_name: zeros}
                yield _Mistake("scale", f"{scale_name} and {zero_name} {words}", 4, changed)
    yield from _crossed_lines(inputs)
    yield from _other_blocks(op, inputs)
    if "a_scale" in inputs and "b_scale" in inputs:
        a, b = (_common(widen(inputs[f"{name}_scale"]), name, stored) for name in op.inputs)
        for (words, left), (same, right) in product(a, b):
            if words == same:
                yield _Mistake(
                    "scale", f"a_scale and b_scale {words}", 3, {"a_scale": left, "b_scale": right}
                )


def _crossed_lines(inputs: Tensors) -> Iterator[_Mistake]:
    """In a square output, the scales of its rows fit its columns too."""
    a, b = (widen(inputs.get(f"{name}_scale", np.ones((1, 1)))) for name in "ab")
    if inputs["a"].shape[-2] != inputs["b"].shape[-1] or (a.shape[-1], b.shape[-2]) != (1, 1):
        return
    if not {a.shape[-2], b.shape[-1]} <= {1, inputs["b"].shape[-1]}:
        return
    one, blocks = (
        np.ones((1, 1)),
        {"a_block": (1, inputs["a"].shape[-1]), "b_block": (inputs["a"].shape[-1], 1)},
    )
    for words, rows, columns, cost in (
        ("a_scale transposed, so that it scales the columns", one, a.mT * b, 2),
        ("b_scale transposed, so that it scales the rows", a * b.mT, one, 2),
        ("a_scale and b_scale transposed, each in the other's place", b.mT, a.mT, 3),
    ):
        yield _Mistake("scale", words, cost, {"a_scale": rows, "b_scale": columns}, blocks)


def wrong_scales(scale: Array, axes: dict[int, str]) -> Iterator[tuple[str, Array, float]]:
    """The scales under each usual mistake, with its words and its cost."""
    yield "left out", np.ones_like(scale), 0
    yield "inverted, so that it divides where it should multiply", 1 / scale, 2
    yield "applied twice", scale**2, 3
    yield from ((words, other, 3) for words, other in misplaced(scale, axes))


def misplaced(grid: Array, axes: dict[int, str]) -> Iterator[tuple[str, Array]]:
    """Each block with the value of another."""
    for axis, name in axes.items():
        if (count := grid.shape[axis]) == 1:
            continue
        places = np.arange(count)
        yield f"taken from the first block along {name} for all", grid.take(0 * places, axis)
        if count > 2:
            yield f"taken from the last block along {name} for all", grid.take(0 * places + count - 1, axis)
            last = np.minimum(places, count - 2)
            yield f"taken from the block before, for the last block along {name}", grid.take(last, axis)
        for step in (1, -1, 2, -2) if count > 3 else (1, -1):
            words = f"shifted by {_SHIFTS[step].format(name)}"
            yield words, grid.take(places + step, axis, mode="wrap")
            yield words, grid.take(places + step, axis, mode="clip")
            # An index that runs off a row lands in the next.
            yield words, np.roll(grid.swapaxes(axis, -1), -step).swapaxes(axis, -1)
    if min(grid.shape[-2:]) > 1:
        yield "taken from the first block for all", np.broadcast_to(grid[..., :1, :1], grid.shape)
        yield "transposed", grid.reshape(grid.mT.shape).mT
        yield "transposed", grid.mT.reshape(grid.shape)


def read_as_plain(memory: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Swizzled memory taken for rows, with and without their padding."""
    *batch, rows, columns = shape
    for pitch in {columns, columns + -columns % 4}:
        yield memory.reshape(*batch, -1)[..., : rows * pitch].reshape(*batch, rows, pitch)[..., :columns]


def swizzled(lines: Array) -> Array:
    memory = np.zeros((*lines.shape[:-2], swizzled_size(*lines.shape[-2:])), lines.dtype)
    memory[..., swizzled_places(*lines.shape[-2:])] = lines
    return memory


def _swizzles(name: str, scale: Array, stored: OpCall) -> Iterator[tuple[str, Array, float]]:
    """Swizzled scales read as plain ones, and the reverse."""
    op, lines = stored.bound_op.op, scale if name == "a" else scale.mT
    if lines.size == 1:
        return
    assert isinstance(op, ScaledMatmul)
    if op.is_swizzled(name):
        memory = widen(as_scales(stored.inputs[f"{name}_scale"], op.scale_dtype).ravel("K"))
    else:
        memory = swizzled(lines)
    others = [
        (f"{_SWIZZLE}, and read without being unswizzled", x) for x in read_as_plain(memory, lines.shape)
    ]
    rows, columns = lines.shape[-2:]
    padded = np.pad(lines, [(0, 0)] * (lines.ndim - 2) + [(0, -rows % 128), (0, -columns % 4)])
    unswizzled = padded.reshape(*lines.shape[:-2], -1)[..., swizzled_places(rows, columns)]
    for words, other in [*others, (f"read as if {_SWIZZLE}, though stored plainly", unswizzled)]:
        yield words, other if name == "a" else other.mT, 3


def _common(scale: Array, name: str, stored: OpCall) -> Iterator[tuple[str, Array]]:
    """The mistakes that one piece of code makes for both operands."""
    along_k = {K_AXES[name]: "K"}
    yield from (x[:2] for x in (*wrong_scales(scale, along_k), *_swizzles(name, scale, stored)))


def _other_blocks(op: ScaledMatmul, inputs: Tensors) -> Iterator[_Mistake]:
    """The scales in order, each spread over too many or too few elements, in one operand or in both."""
    a, b = (dict(_reblocked(op.operand(name, inputs), name)) for name in op.inputs)
    for name, mistakes in (("a", a), ("b", b)):
        yield from (x._replace(words=f"{name} {x.words}") for x in mistakes.values())
    for left, right in ((a[key], b[key]) for key in a if key in b and a[key].words == b[key].words):
        changed, params = {**left.inputs, **right.inputs}, {**left.params, **right.params}
        yield _Mistake("scale", f"a and b {left.words}", 3, changed, params)


def _reblocked(operand: Quantised, name: str) -> Iterator[tuple[object, _Mistake]]:
    """Each mistake comes with a key, which it shares with the same mistake in the other operand."""
    axis, parts = K_AXES[name], {f"{name}_scale": operand.scale, f"{name}_zero": operand.zero}
    size, shape = operand.block[axis], operand.values.shape
    if operand.scale is None or not 1 < size < shape[axis]:
        return

    def along_k(extent: int) -> Block:
        return (operand.block[0], extent) if axis == -1 else (extent, operand.block[1])

    blocks = {"twice": along_k(2 * size), "half": along_k(size // 2)}
    # Where the last block is partial, a size taken from the number of blocks is too small.
    for whole in (math.floor, math.ceil) if shape[axis] % size else ():
        rows, columns = (whole(shape[x] / grid_of(shape, operand.block)[x]) for x in (-2, -1))
        blocks[f"{whole.__name__} K"] = along_k((rows, columns)[axis])
        blocks[f"{whole.__name__} both"] = rows, columns
    for (key, block), mode in product(blocks.items(), ("clip", "wrap")):
        changed = {part: x for part, x in parts.items() if x is not None}
        for side in (-2, -1):
            places = np.arange(grid_of(shape, block)[side])
            changed = {part: x.take(places, side, mode=mode) for part, x in changed.items()}  # type: ignore[call-overload]
        words = f"with a scale for every {block[axis]:,} elements along K, not every {size:,}"
        if key not in ("twice", "half"):
            words += ", as if the blocks divided the matrix evenly"
        if block[axis] != size:
            yield (key, mode), _Mistake("scale", words, 3, changed, {f"{name}_block": block})


def _other_nibbles(values: Array, name: str, stored: OpCall) -> Iterator[tuple[str, Array]]:
    """A byte's two elements not taken apart: one nibble used twice, or the low one left unmasked."""
    op, dtype = stored.bound_op.op, dtype_of(values)
    assert isinstance(op, ScaledMatmul)
    packing = op.words(name).packing
    if bits_of(dtype) != 4 or values.size > LARGEST_REPACKED or packing in ("awq", "none"):
        return
    low, high = (1, 0) if packing == "high_first" else (0, 1)
    for axis, along in _AXIS_NAMES[name].items():
        lows, highs = (reordered(values, (place, place), axis) for place in (low, high))
        yield f"the low nibble of each byte used for both its elements, along {along}", lows
        yield f"the high nibble of each byte used for both its elements, along {along}", highs
        if is_integer(dtype):
            whole = highs.astype(np.int16) * 16 + (lows.view(np.uint8) & 15)
            is_low = np.arange(values.shape[axis]) % 2 == low
            unmasked = np.where(is_low[:, None] if axis == -2 else is_low, whole, highs.astype(np.int16))
            yield f"the low nibble of each byte left unmasked, along {along}", unmasked


def off_by(offset: float) -> str:
    size = "one" if abs(offset) == 1 else format_number(abs(offset))
    return f"too {'large' if offset > 0 else 'small'} by {size}"


def _everywhere(zero: float) -> str:
    return f"taken to be {format_number(zero)} everywhere"


def _assumed(zero: float) -> str:
    return f"with a zero point of {format_number(zero)}, though it has none"


def _fitted_zeros(op_slice: OpSlice, op: ScaledMatmul) -> Iterator[_Mistake]:
    """One number added to the zero points, or in their place. The output is linear in either."""
    inputs = op_slice.whole.inputs
    for name in op.inputs:
        key = f"{name}_zero"
        starts: list[tuple[Array, Callable[[float], str]]]
        if key in inputs:
            zero = widen(inputs[key])
            subject, starts = key, [(0 * zero, _everywhere), (zero, off_by)]
        elif is_integer(dtype_of(inputs[name])):
            subject, starts = name, [(np.zeros((1, 1)), _assumed)]
        else:
            continue
        for start, words in starts:
            before, after = (op_slice.predict_whole(None, **{key: start + step}) for step in (0, 1))
            fitted = least_squares_slope(op_slice.elements, after - before, before)
            # Halves, for the middle of a range, such as 7.5.
            if math.isfinite(fitted) and (number := round(2 * fitted) / 2):
                yield _Mistake("zero_point", f"{subject} {words(number)}", FITTED_COST, {key: start + number})


def _wrong_zeros(operand: Quantised, axes: dict[int, str]) -> Iterator[tuple[str, Array, float]]:
    assert operand.zero is not None
    zero = widen(operand.zero)
    yield "left out", 0 * zero, 0
    yield from ((off_by(step), zero + step, 1) for step in (1, -1))
    yield "added, not subtracted", -zero, 2
    if operand.scale is not None:
        yield "subtracted after the scale, not before it", zero / widen(operand.scale), 2
    if is_integer(dtype := dtype_of(operand.values)) and bits_of(dtype) <= 8:
        count = 2 ** bits_of(dtype)
        if integer_range(dtype)[0] == 0:
            yield _everywhere(count // 2), np.full_like(zero, count // 2), 2
            yield "read as signed, though it is unsigned", np.where(zero >= count // 2, zero - count, zero), 2
        else:
            yield "read as unsigned, though it is signed", zero % count, 2
    if bits_of(dtype) == 4:
        for axis, name in axes.items():
            for words, order in nibble_orders(zero.shape[axis]):
                yield f"read with {words}, along {name}", reordered(zero, order, axis), 4
    for words, other in misplaced(zero, axes):
        yield words if np.ptp(other) else _everywhere(other.flat[0]), other, 4


def _other_signs(operand: Quantised) -> Iterator[tuple[str, Array, Array]]:
    """The values and zero points of a kernel that mistakes how integers are signed."""
    dtype = dtype_of(operand.values)
    if (
        not is_integer(dtype)
        or dtype.kind == "b"
        or bits_of(dtype) > 8
        or operand.values.size > LARGEST_REPACKED
    ):
        return
    signed, half = integer_range(dtype)[0] < 0, 2 ** (bits_of(dtype) - 1)
    other = DTYPES[f"u{dtype.name}" if signed else dtype.name[1:]]
    bits = (operand.values.view(np.uint8) & (2 * half - 1)).view(other)
    none = np.zeros((1, 1))
    zero = none if operand.zero is None else widen(operand.zero)
    words = "read as unsigned, though it is signed" if signed else "read as signed, though it is unsigned"
    yield words, bits, zero
    if signed:
        yield f"{words}, with a zero point of {half}", bits, zero + half
    if operand.zero is not None:
        yield f"{words}, and without its zero point", bits, none
        yield (
            f"and its zero point {words}",
            bits,
            zero % (2 * half) if signed else (zero + half) % (2 * half) - half,
        )
    else:
        for assumed in (half, 1, -1):
            yield _assumed(assumed), operand.values, none + assumed

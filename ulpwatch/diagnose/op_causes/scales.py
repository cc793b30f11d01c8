"""Hypotheses for scaled_matmul: an operand unpacked wrongly, or given the wrong scales or zero points."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.causes.packing import LARGEST_REPACKED, nibble_orders, repackings
from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_slice import OpSlice, select_elements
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
    for mistake in _mistakes(op, inputs, stored):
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
            subject = "a or b" if both_packed and words.endswith("along K") else name
            yield _Mistake("packing", f"{subject} read with {words}", 2, {name: values})
        for words, values, zero in _other_signs(operand):
            yield _Mistake("zero_point", f"{name} {words}", 1, {name: values, zero_name: zero})
        if operand.scale is not None:
            scale = widen(operand.scale)
            for words, other, cost in (*wrong_scales(scale, axes), *_swizzles(name, scale, stored)):
                yield _Mistake("scale", f"{scale_name} {words}", cost, {scale_name: other})
            yield from _other_blocks(operand, name)
        if operand.zero is None:
            continue
        for words, other, cost in _wrong_zeros(operand, axes):
            yield _Mistake("zero_point", f"{zero_name} {words}", cost, {zero_name: other})
        if operand.scale is not None and operand.scale.shape == operand.zero.shape:
            pairs = zip(misplaced(operand.scale, axes), misplaced(operand.zero, axes), strict=True)
            for (words, scales), (_, zeros) in pairs:
                changed = {scale_name: scales, zero_name: zeros}
                yield _Mistake("scale", f"{scale_name} and {zero_name} {words}", 4, changed)
    yield from _crossed_lines(inputs)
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
        for step in (1, -1):
            words = f"shifted by one block along {name}, to the {'next' if step > 0 else 'previous'} block's"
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


def _other_blocks(operand: Quantised, name: str) -> Iterator[_Mistake]:
    """The scales in order, each spread over too many or too few elements."""
    axis, parts = K_AXES[name], {f"{name}_scale": operand.scale, f"{name}_zero": operand.zero}
    size = operand.block[axis]
    for extent in (2 * size, size // 2) if 1 < size < operand.values.shape[axis] else ():
        block = (operand.block[0], extent) if axis == -1 else (extent, operand.block[1])
        places = np.arange(grid_of(operand.values.shape, block)[axis])
        words = f"{name} with a scale for every {extent:,} elements along K, not every {size:,}"
        for mode in ("clip", "wrap"):
            changed = {key: x.take(places, axis, mode=mode) for key, x in parts.items() if x is not None}
            yield _Mistake("scale", words, 3, changed, {f"{name}_block": block})


def _wrong_zeros(operand: Quantised, axes: dict[int, str]) -> Iterator[tuple[str, Array, float]]:
    assert operand.zero is not None
    zero = widen(operand.zero)
    yield "left out", 0 * zero, 0
    yield "too large by one", zero + 1, 1
    yield "too small by one", zero - 1, 1
    yield "added, not subtracted", -zero, 2
    if operand.scale is not None:
        yield "subtracted after the scale, not before it", zero / widen(operand.scale), 2
    if is_integer(dtype := dtype_of(operand.values)) and bits_of(dtype) <= 8:
        count = 2 ** bits_of(dtype)
        if integer_range(dtype)[0] == 0:
            yield f"taken to be {count // 2} everywhere", np.full_like(zero, count // 2), 2
            yield "read as signed, though it is unsigned", np.where(zero >= count // 2, zero - count, zero), 2
        else:
            yield "read as unsigned, though it is signed", zero % count, 2
    if bits_of(dtype) == 4:
        for axis, name in axes.items():
            for words, order in nibble_orders(zero.shape[axis]):
                yield f"read with {words}, along {name}", reordered(zero, order, axis), 4
    yield from ((words, other, 4) for words, other in misplaced(zero, axes))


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
            yield f"with a zero point of {assumed}, though it has none", operand.values, none + assumed

"""TOSA's six data sets for dot products. They take no seed, and match Arm's generator bit for bit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ulpwatch.errors import InputError, unknown
from ulpwatch.ops.base import BoundOp
from ulpwatch.tensors.dtypes import Array, DType
from ulpwatch.tensors.rounding import round_to

_OPERANDS = {"matmul": ("a", "b"), "conv2d": ("x", "weight", "bias"), "sum": ("x",)}
_WEIGHT, _BIAS = 1, 2
# The largest operand whose square still fits the output, by the operand's dtype and the output's.
_LARGEST = {
    ("float32", "float32"): 2.0**64 - 2.0**40,
    ("bfloat16", "bfloat16"): 2.0**64 - 2.0**56,
    ("bfloat16", "float32"): 2.0**64 - 2.0**56,
    ("float16", "float16"): 255.875,
    ("float16", "float32"): 65504.0,
    ("float8_e4m3fn", "float16"): 240.0,
    ("float8_e4m3fn", "float32"): 448.0,
    ("float8_e5m2", "float16"): 224.0,
    ("float8_e5m2", "float32"): 57344.0,
}


def tosa_input(bound_op: BoundOp, name: str, output: DType, data_set: int) -> Array:
    """The op's input `name` from this data set, for an output of the dtype `output`."""
    check_tosa_input(bound_op, name, output, data_set)
    tensor, number = bound_op.types[name], _OPERANDS[bound_op.op.name].index(name)
    if tensor.size == 0 or (number == _BIAS and data_set != 1):
        return np.zeros(tensor.shape, tensor.dtype)
    largest = _LARGEST[tensor.dtype.name, output.name]
    operand = _Operand(number, tensor.shape, bound_op.dot_length or 0, _positions(bound_op, name), largest)
    return round_to(_DATA_SETS[data_set](operand).astype(np.float32), tensor.dtype)


def check_tosa_input(bound_op: BoundOp, name: str, output: DType, data_set: int) -> None:
    """Refuses whatever TOSA has no data for."""
    if isinstance(data_set, bool) or not isinstance(data_set, int) or not 0 <= data_set < len(_DATA_SETS):
        raise InputError(f"TOSA's data sets are numbered 0 to 5, got {data_set!r:.60}")
    if bound_op.op.name not in _OPERANDS:
        raise InputError(f"TOSA has data sets for {', '.join(_OPERANDS)}, and none for {bound_op.op.name}")
    if name not in bound_op.types:
        raise InputError(unknown(f"{bound_op.op.name} input", name, bound_op.types))
    dtype = bound_op.types[name].dtype
    if name == "bias" and dtype != output:
        raise InputError(f"a TOSA bias has the output's dtype, {output.name}, not {dtype.name}")
    if (dtype.name, output.name) not in _LARGEST:
        pairs = ", ".join(" to ".join(pair) for pair in _LARGEST)
        raise InputError(f"TOSA has no data for {dtype.name} to {output.name}. Choose from: {pairs}.")
    if not bound_op.dot_length:
        raise InputError("TOSA's data sets need a dot product of at least one term")


@dataclass(frozen=True)
class _Operand:
    """One operand to generate. `number` is its place among the op's inputs.

    `positions` broadcasts to `shape`, and holds each element's place in its dot product.
    """

    number: int
    shape: tuple[int, ...]
    length: int
    positions: Array
    largest: float

    def draw(self, stream: int) -> Array:
        return _stream(stream, math.prod(self.shape)).reshape(self.shape)

    def draw_pair(self, stream: int) -> tuple[Array, Array]:
        values = _stream(stream, 2 * math.prod(self.shape))
        return values[::2].reshape(self.shape), values[1::2].reshape(self.shape)

    def draw_choice(self, stream: int) -> Array:
        """A random mask. The input and the weight get opposite masks, so their products are zero."""
        return np.asarray((self.draw(stream) < 0) == (self.number == _WEIGHT))


def _positions(bound_op: BoundOp, name: str) -> Array:
    shape = bound_op.types[name].shape
    if bound_op.op.name == "sum":
        return _coordinates(shape, bound_op.op.scalars(bound_op.types)["axis"])
    if name == "b" and len(shape) > 1:
        return _coordinates(shape, -2)
    if name in ("a", "b", "bias"):
        return _coordinates(shape, -1)
    _, height, width, channels = bound_op.types["weight"].shape
    row, column, channel = (_coordinates(shape, axis) for axis in (1, 2, 3))
    return np.asarray((row % height * width + column % width) * channels + channel)


def _coordinates(shape: tuple[int, ...], axis: int) -> Array:
    return np.indices(shape, sparse=True)[axis]


def _stream(number: int, count: int) -> Array:
    """The first values of a linear congruential stream, in [-1, 1]."""
    multiplier, increment = (8 * number + 1) * 0x705A5E75 % 2**32, 1
    states = np.full(count, (multiplier + 1) % 2**32, np.uint32)
    # Composing the step with itself doubles its reach, so each round doubles the states that are known.
    known = 1
    while known < count:
        fresh = min(known, count - known)
        states[known : known + fresh] = states[:fresh] * np.uint32(multiplier) + np.uint32(increment)
        multiplier, increment = multiplier**2 % 2**32, (multiplier + 1) * increment % 2**32
        known *= 2
    magnitudes = (states & np.uint32(2**31 - 1)).astype(np.float32).astype(np.float64) / 2**31
    return np.where(states >= 2**31, -magnitudes, magnitudes)


def _sign(values: Array) -> Array:
    return np.where(values < 0, -1.0, 1.0)


def _zero_products(operand: _Operand) -> Array:
    return np.where(operand.draw_choice(0), operand.draw(1), 0.0)


def _large_exponents(operand: _Operand) -> Array:
    first, second = operand.draw_pair(3 + operand.number)
    weights = (0.75 * _sign(first) + 0.25 * second).astype(np.float32)
    if operand.number == _BIAS:
        return weights * (np.float32(operand.largest) ** 2 / np.float32(operand.length + 1))
    return operand.largest / math.sqrt(operand.length + 1) * weights.astype(np.float64)


def _small_after_large(operand: _Operand) -> Array:
    small = operand.draw(6 + operand.number) / math.sqrt(operand.length)
    return np.where(operand.positions == 0, 1.0, small)


def _varied_after_large(operand: _Operand) -> Array:
    first, second = operand.draw_pair(9 + operand.number)
    return np.where(operand.positions == 0, 16 * _sign(first), np.exp(2 * first).astype(np.float32) * second)


def _some_zero_products(operand: _Operand) -> Array:
    chosen = operand.draw_choice(12)
    values = np.where(chosen, operand.largest / math.sqrt(operand.length) * operand.draw(13), 0.0)
    return np.where(operand.positions == operand.length // 2, np.where(chosen, 0.5, -0.5), values)


def _wide_range(operand: _Operand) -> Array:
    # The standard's text has sqrt(KS) here, but Arm's generator adds the 1.
    return operand.largest / math.sqrt(operand.length + 1) * operand.draw(15 + operand.number)


_DATA_SETS: list[Callable[[_Operand], Array]] = [
    _zero_products,
    _large_exponents,
    _small_after_large,
    _varied_after_large,
    _some_zero_products,
    _wide_range,
]

"""What TOSA's dot-product rules derive from an op: the bound tensor and the limits."""

import math
from collections.abc import Sequence

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Tensors
from ulpwatch.ops.problem import Problem
from ulpwatch.tensors.dtypes import Array, DType, format_of

DOT_OPS = ("matmul", "conv2d", "sum")
FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def require_dtype(rule: str, dtype: DType, names: Sequence[str] = FLOATS) -> None:
    if dtype.name not in names:
        raise InputError(f"{rule} is defined for {', '.join(names[:-1])} and {names[-1]}, not {dtype.name}")


def require_dot_product(rule: str, problem: Problem) -> None:
    if problem.op.name not in DOT_OPS:
        raise InputError(
            f"{rule} judges dot products ({', '.join(DOT_OPS)}), and {problem.op.name} is not one of them"
        )


def require_float_inputs(rule: str, problem: Problem) -> None:
    for name, tensor in problem.types.items():
        if tensor.dtype.name not in FLOATS:
            raise InputError(f"{rule} takes inputs of {', '.join(FLOATS)}, but {name} is {tensor.dtype.name}")


def plain_bound(problem: Problem, wide: Tensors) -> Array:
    """The bound of the 2023 rule: the op on its inputs' magnitudes."""
    return problem.op.reference({name: np.abs(values) for name, values in wide.items()})


def floored_bound(problem: Problem, wide: Tensors, local: bool) -> Array:
    """The bound of the 1.x rules, in which no magnitude is below its dtype's smallest normal number."""
    magnitudes = {
        name: np.maximum(np.abs(values), format_of(problem.types[name].dtype).smallest_normal)
        for name, values in wide.items()
    }
    if problem.op.name == "conv2d" and not local:
        # fmax, because one NaN in the input must not exempt every output.
        largest = np.fmax.reduce(magnitudes["x"], axis=None, initial=0.0)
        magnitudes["x"] = np.full_like(magnitudes["x"], largest)
    return problem.op.reference(magnitudes)


def require_accumulator(accumulator: DType, output: DType) -> None:
    if accumulator.kind in "iubc" or format_of(accumulator).fraction_bits < format_of(output).fraction_bits:
        raise InputError(
            f"TOSA needs a float accumulator at least as precise as the output, {output.name}, "
            f"but `accumulate` is {accumulator.name}"
        )


def scaled_length(length: int, accumulator: DType, output: DType, nonzero_bias: bool) -> int:
    """TOSA's `ksb`. A wider accumulator rounds less, which counts as a shorter sum."""
    spare_bits = format_of(accumulator).fraction_bits - format_of(output).fraction_bits
    return math.ceil(length / 2 ** (spare_bits / 2)) + nonzero_bias


def error_limits(ksb: int, operands: Sequence[DType], accumulator: DType) -> dict[str, float]:
    if accumulator == np.float32 and all(dtype.itemsize == 1 for dtype in operands):
        run = min(ksb, 64)
        return {"abs_bound": 2.0 * max(ksb, 2**10 * run), "variance_bound": 1.6 * max(ksb, 2**20 * run)}
    factor = 6.0 if all(dtype == np.float32 for dtype in operands) else 2.0
    return {"abs_bound": factor * ksb, "variance_bound": 1.6 * ksb}

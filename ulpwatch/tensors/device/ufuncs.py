"""NumPy's element-wise functions and reductions, on tensors that already have the dtype to compute in."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpwatch.tensors.device.storage import is_coded, is_wide_unsigned
from ulpwatch.tensors.dtypes import DType, bits_of


def _product(a: Tensor, b: Tensor) -> Tensor:
    # In float64, which neither autocast nor a setting for tf32 narrows.
    if not a.is_floating_point():
        raise NotImplementedError("a product of integers on a device")
    return (a.double() @ b.double()).to(a.dtype)


def _ldexp(values: Tensor, exponents: Tensor) -> Tensor:
    """From the bits of two powers, since PyTorch's own calls `pow`, and no one float reaches 2**-1074."""
    exponents = exponents.long().clamp(-2044, 2046)
    first, second = (((x + 1023) << 52).view(torch.float64) for x in (exponents >> 1, (exponents + 1) >> 1))
    return (values.double() * first * second).to(values.dtype)


def _bit_count(values: Tensor) -> Tensor:
    bits = values.abs().long()
    for shift, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        bits = (bits & mask) + (bits >> shift & mask)
    return (bits * 0x0101010101010101 >> 56).to(torch.uint8)


_ON_BITS = "add subtract multiply bitwise_and bitwise_or bitwise_xor"
_BY_ORDER = "greater greater_equal less less_equal maximum minimum fmax fmin"
_OTHERS = """
    not_equal absolute negative divide floor_divide remainder square sqrt exp exp2 expm1 log log2
    logaddexp sin cos tanh cosh hypot floor ceil trunc copysign signbit frexp isfinite isinf isnan
"""
_UFUNCS: dict[str, Callable[..., Any]] = {
    name: getattr(torch, name) for name in f"{_ON_BITS} {_BY_ORDER} {_OTHERS}".split()
} | {
    "equal": torch.eq,
    "invert": torch.bitwise_not,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "power": torch.pow,
    "rint": torch.round,
    # PyTorch gives NaN the sign 0.
    "sign": lambda x: torch.where(x != x, x, x.sign()),
    "matmul": _product,
    "ldexp": _ldexp,
    "bitwise_count": _bit_count,
}
_SAME_IF_UNSIGNED = {*_ON_BITS.split(), "equal", "not_equal", "invert", "left_shift"}


def apply(ufunc: np.ufunc, operands: Sequence[Tensor], dtype: DType) -> Any:
    """`dtype` is that of the first operand."""
    name = ufunc.__name__
    if name not in _UFUNCS or is_coded(dtype):
        raise NotImplementedError(f"{name} of {dtype} on a device")
    if not is_wide_unsigned(dtype) or name in _SAME_IF_UNSIGNED:
        return _UFUNCS[name](*operands)
    if name == "right_shift":
        values, shift = operands
        halved = values >> 1 & torch.iinfo(values.dtype).max
        return torch.where(shift == 0, values, halved >> shift - 1)
    if name not in _BY_ORDER.split():
        raise NotImplementedError(f"{name} of {dtype} on a device")
    result = _UFUNCS[name](*(in_order(x, dtype) for x in operands))
    return result if result.dtype == torch.bool else in_order(result, dtype)


def in_order(values: Tensor, dtype: DType) -> Tensor:
    """Makes unsigned integers that are held as signed ones compare rightly. It is its own inverse."""
    if is_coded(dtype):
        raise NotImplementedError(f"comparing {dtype} on a device")
    return values ^ -(2 ** (bits_of(dtype) - 1)) if is_wide_unsigned(dtype) else values


def reduce(ufunc: np.ufunc, values: Tensor, axes: tuple[int, ...], dtype: DType) -> Tensor:
    """Keeps the axes, of which there is at least one."""
    if ufunc is np.add and not is_coded(dtype):
        return values.sum(axes, keepdim=True, dtype=values.dtype)
    if ufunc is np.multiply and not is_coded(dtype):
        for axis in axes:
            values = values.prod(axis, keepdim=True, dtype=values.dtype)
        return values
    if ufunc in (np.logical_or, np.logical_and):
        return (values.any if ufunc is np.logical_or else values.all)(axes, keepdim=True)
    if ufunc in (np.maximum, np.minimum):
        extreme = torch.amax if ufunc is np.maximum else torch.amin
        return in_order(extreme(in_order(values, dtype), axes, keepdim=True), dtype)
    if ufunc not in (np.fmax, np.fmin):
        raise NotImplementedError(f"a reduction by {ufunc.__name__} on a device")
    plain, never = (np.maximum, -math.inf) if ufunc is np.fmax else (np.minimum, math.inf)
    if not values.is_floating_point():
        return reduce(plain, values, axes, dtype)
    missing = values.isnan()
    found = reduce(plain, values.masked_fill(missing, never), axes, dtype)
    return found.masked_fill(missing.all(axes, keepdim=True), math.nan)

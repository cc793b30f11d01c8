"""Trials of `quantize`: the oracles' quantisers, and one in steps that can each go wrong."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gfloat
import gguf
import numpy as np
import torch
from gfloat import RoundMode
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

from benchmarks.corpus import pick
from benchmarks.problems import Array, Random, Shape
from benchmarks.quantised import formats
from benchmarks.quantised.formats import E2M1, E4M3, FLOATS, Matrix
from benchmarks.quantised.trial import Kernel, Trial, draw, padded, spread, stored

_INTEGER_LIMITS = {"uint4": (0, 15), "int8": (-127, 127)}
_TO_INTEGER: dict[RoundMode, Callable[[Array], Array]] = {
    RoundMode.TiesToEven: np.rint,
    RoundMode.TiesToAway: lambda x: np.trunc(x + np.copysign(0.5, x.astype(np.float64))),
    RoundMode.TowardZero: np.trunc,
}


@dataclass(frozen=True)
class Quantiser:
    """A float32 kernel. With the defaults after `tensor_scale`, it is correct."""

    x: Array
    element: str
    block: Shape
    scale_dtype: torch.dtype
    recipe: str
    tensor_scale: float = 1.0
    rounding: RoundMode = RoundMode.TiesToEven
    reciprocal: bool = False
    saturates: bool = True
    # The values of each block, [..., rows, columns], that the search for its range sees.
    searched: Callable[[Array], Array] = np.asarray
    scale_factor: float = 1.0
    divides_by_stored_scale: bool = True

    def __call__(self) -> Matrix:
        whole = padded(self.x, self.block)
        blocks = whole.reshape(len(whole) // self.block[0], self.block[0], -1, self.block[1]).swapaxes(1, 2)
        seen = self.searched(blocks)
        low, high = np.minimum(seen.min((2, 3)), 0), np.maximum(seen.max((2, 3)), 0)
        exact = self._scale(low, high) * np.float32(self.scale_factor)
        scale = torch.from_numpy(exact).to(self.scale_dtype)
        used = (scale.float().numpy() if self.divides_by_stored_scale else exact) * np.float32(
            self.tensor_scale
        )
        divisors = spread(used, self.block, self.x.shape)
        scaled = self.x * (1 / divisors) if self.reciprocal else self.x / divisors
        if self.element in FLOATS:
            form = FLOATS[self.element]
            rounded = gfloat.round_ndarray(form, scaled.astype(np.float64), self.rounding, self.saturates)
            return Matrix(
                gfloat.encode_ndarray(form, rounded).astype(np.uint8), self.element, self.block, scale
            )
        integers, zero = _TO_INTEGER[self.rounding](scaled), None
        if self.recipe == "minmax":
            zero = np.rint(-low / used).astype(np.int32)
            integers = integers + spread(zero, self.block, self.x.shape)
        codes = integers.clip(*_INTEGER_LIMITS[self.element])
        return Matrix(codes.astype(np.int8).view(np.uint8), self.element, self.block, scale, zero)

    def _scale(self, low: Array, high: Array) -> Array:
        largest = FLOATS[self.element].max if self.element in FLOATS else _INTEGER_LIMITS[self.element][1]
        span = np.maximum(
            high - low if self.recipe == "minmax" else np.maximum(high, -low), np.float32(1e-30)
        )
        exact = span / np.float32(largest) / np.float32(self.tensor_scale)
        if self.recipe == "floor":
            return np.asarray(np.ldexp(np.float32(1), np.frexp(span)[1] - math.frexp(largest)[1]))
        if self.recipe == "rceil":
            return np.exp2(np.ceil(np.log2(exact.astype(np.float64)))).astype(np.float32)
        return np.asarray(exact.clip(2.0**-6, 448) if self.scale_dtype == torch.float8_e4m3fn else exact)


def _faulty_steps(q: Quantiser) -> Iterator[tuple[str, str, Quantiser]]:
    yield "truncates", "rounding", replace(q, rounding=RoundMode.TowardZero)
    yield "range_of_half_a_block", "scale", replace(q, searched=lambda x: x[..., : x.shape[-1] // 2])
    if q.recipe != "minmax":
        yield "maximum_without_abs", "scale", replace(q, searched=lambda x: np.maximum(x, 1e-4))
    if q.recipe in ("floor", "rceil"):
        yield "exponent_one_too_low", "scale", replace(q, scale_factor=0.5)
        yield "exponent_one_too_high", "scale", replace(q, scale_factor=2)
    if q.element == E4M3 and q.recipe == "absmax":
        yield "scaled_to_240", "scale", replace(q, scale_factor=448 / 240)
    if q.element in (E4M3, "float8_e5m2"):
        yield "does_not_saturate", "nonfinite", replace(q, saturates=False)
    if q.element == "uint4":
        yield "range_over_16", "scale", replace(q, scale_factor=15 / 16)
    if q.scale_dtype == torch.float8_e4m3fn:
        yield "divides_by_unrounded_scale", "scale", replace(q, divides_by_stored_scale=False)


def _faulty_stores(right: Matrix) -> Iterator[tuple[str, str, Matrix]]:
    codes, scale, length = right.codes, right.scale, right.codes.shape[1]
    yield "scales_transposed", "scale", replace(right, scale=scale.T.reshape(scale.shape))
    yield "scales_one_late", "scale", replace(right, scale=scale.float().roll(1).to(scale.dtype))
    if scale.dtype == torch.float32:
        yield "reciprocal_stored", "scale", replace(right, scale=1 / scale)
    if right.element in (E2M1, "uint4"):
        yield "swapped_nibbles", "packing", replace(right, codes=codes[:, np.arange(length) ^ 1])
    if right.zero is not None:
        yield "zero_stored_less_one", "zero_point", replace(right, zero=right.zero - 1)
    if spare := length % right.block[1]:
        yield (
            "partial_block_skipped",
            "tail",
            replace(right, codes=codes * (np.arange(length) < length - spare)),
        )


def _trial(q: Quantiser, dtype: str, oracles: dict[str, Matrix], swizzled: bool = False) -> Trial:
    right = next(iter(oracles.values()))

    def outputs(make: Callable[[], Matrix], swizzle: Callable[[Any], Any] = to_blocked) -> dict[str, Any]:
        m = make()
        written = {"out": m.words, "scale": swizzle(m.scale) if swizzled else m.scale}
        return written if m.zero is None else written | {"zero": m.zero}

    def numbers(written: dict[str, Any]) -> Array:
        codes = formats.codes_of(torch.as_tensor(written["out"]), q.element, q.x.shape)
        scale = from_blocked(written["scale"].float(), *right.scale.shape) if swizzled else written["scale"]
        m = Matrix(codes, q.element, q.block, scale, written.get("zero"))
        return stored(m.dequantised * q.tensor_scale, "float32")

    def as_plain(scale: torch.Tensor) -> torch.Tensor:
        whole = padded(scale.view(torch.uint8).numpy(), (128, 4))
        return torch.from_numpy(whole.ravel()).view(scale.dtype)

    correct: dict[str, Callable[[], Matrix]] = {name: partial(replace, m) for name, m in oracles.items()}
    correct |= {
        "divides": q,
        "reciprocal_ties_away": replace(q, reciprocal=True, rounding=RoundMode.TiesToAway),
    }
    kernels = {name: Kernel(partial(outputs, make)) for name, make in correct.items()}
    kernels |= {name: Kernel(partial(outputs, wrong), cause) for name, cause, wrong in _faulty_steps(q)}
    for name, cause, m in _faulty_stores(right):
        kernels[name] = Kernel(partial(outputs, partial(replace, m)), cause)
    if swizzled:
        kernels["scales_not_swizzled"] = Kernel(partial(outputs, q, as_plain), "scale")
    inputs: dict[str, Any] = {"x": stored(q.x, dtype)}
    if q.tensor_scale != 1:
        inputs["tensor_scale"] = np.float32([q.tensor_scale])
    params = {"block": q.block, "recipe": q.recipe, "scale_layout": "swizzled" if swizzled else "plain"}
    expected = right.dequantised * q.tensor_scale
    return Trial(
        "quantize", inputs, params | right.storage("out_dtype", "packing"), kernels, expected, numbers
    )


def _input(rng: Random, data: str, rows: tuple[int, ...], lengths: tuple[int, ...]) -> tuple[Array, str]:
    """Values that the dtype holds, as float32. bfloat16 has so few bits that many of them are ties."""
    dtype, shape = pick(rng, ("float32", "bfloat16")), (pick(rng, rows), pick(rng, lengths))
    return stored(draw(rng, data, shape, pick(rng, (0.02, 1, 30))), dtype).astype(np.float32), dtype


def _mx(element: str, rng: Random, data: str) -> Trial:
    (x, dtype), recipe = _input(rng, data, (5, 32, 130), (128, 200, 512)), pick(rng, ("floor", "rceil"))
    q = Quantiser(x, element, (1, 32), torch.float8_e8m0fnu, recipe)
    return _trial(q, dtype, {"torchao": formats.mx(x, element, recipe)}, rng.random() < 0.5)


def _nvfp4(rng: Random, data: str) -> Trial:
    x, dtype = _input(rng, data, (5, 32, 130), (128, 200, 512))
    q = Quantiser(x, E2M1, (1, 16), torch.float8_e4m3fn, "absmax", float(formats.tensor_scale(x)))
    return _trial(q, dtype, {"torchao": formats.nvfp4(x)}, rng.random() < 0.5)


def _float8(block: Shape, rng: Random, data: str) -> Trial:
    x, dtype = _input(rng, data, (5, 32) if block[0] == 1 else (160, 256), (256, 320, 512))
    return _trial(
        Quantiser(x, E4M3, block, torch.float32, "absmax"), dtype, {"torchao": formats.float8(x, block)}
    )


def _uint4(rng: Random, data: str) -> Trial:
    (x, dtype), group = _input(rng, data, (5, 32), (256, 328, 1024)), pick(rng, (32, 128))
    q = Quantiser(x, "uint4", (1, group), torch.float32, "minmax")
    return _trial(q, dtype, {"torchao": formats.uint4(x, group)})


def _q8_0(rng: Random, data: str) -> Trial:
    x, dtype = _input(rng, data, (5, 32), (256, 1024))
    blocks = gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0).reshape(len(x), -1, 34)
    scale = torch.from_numpy(blocks[..., :2].copy().view(np.float16)[..., 0])
    by_gguf = Matrix(blocks[..., 2:].reshape(x.shape), "int8", (1, 32), scale)
    return _trial(Quantiser(x, "int8", (1, 32), torch.float16, "absmax"), dtype, {"gguf": by_gguf})


TRIALS: dict[str, Callable[[Random, str], Trial]] = {
    **{name: partial(_mx, element) for name, element in formats.MX.items()},
    "nvfp4": _nvfp4,
    "float8_1x128": partial(_float8, (1, 128)),
    "float8_128x128": partial(_float8, (128, 128)),
    "uint4": _uint4,
    "q8_0": _q8_0,
}

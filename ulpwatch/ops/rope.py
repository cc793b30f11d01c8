"""Rotary position embedding, with ggml's parameters."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.errors import InputError
from ulpwatch.ops.base import BudgetedOp, InputAxes, Region, Types, last_axes
from ulpwatch.tensors.arrays import asarray, zeros
from ulpwatch.tensors.dtypes import Array, Index, Shape, Tensors
from ulpwatch.tensors.parallel import Slicer
from ulpwatch.validation import AnyCase, Finite

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

Mode = Literal["normal", "neox", "mrope", "vision", "imrope"]

_MODE_NUMBERS = {"normal": 0, "neox": 2, "mrope": 8, "vision": 24, "imrope": 40}
_GENERATED_POSITIONS = 512


def _mode_name(value: object) -> object:
    return next((name for name, number in _MODE_NUMBERS.items() if number == value), value)


class Rope(BudgetedOp):
    """Rotates pairs among the first `n_dims` of x [..., tokens, heads, dim], and copies the rest.

    In the modes with `sections`, a token has up to four positions, such as time, height and width, and each
    pair turns by one of them.
    """

    name = "rope"
    inputs: ClassVar[tuple[str, ...]] = ("x", "positions")
    optional_inputs: ClassVar[tuple[str, ...]] = ("freq_factors",)
    side_inputs: ClassVar[tuple[str, ...]] = ("freq_factors",)
    index_inputs: ClassVar[tuple[str, ...]] = ("positions",)
    list_params: ClassVar[tuple[str, ...]] = ("sections",)

    mode: Annotated[Mode, AnyCase, BeforeValidator(_mode_name)] = "normal"
    sections: Annotated[tuple[NonNegativeInt, ...], Field(max_length=4)] = ()
    inverse: bool = False
    n_dims: PositiveInt | None = None
    freq_base: Positive = 10000.0
    freq_scale: Positive = 1.0
    attn_factor: Finite = 1.0
    ext_factor: Finite = 0.0
    n_ctx_orig: NonNegativeInt = 0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0

    @model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self.ext_factor and (not self.n_ctx_orig or self.freq_base == 1):
            raise InputError("YaRN needs n_ctx_orig, and a freq_base other than 1", "ext_factor")
        return self

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if not self.has_sections and any(self.sections):
            raise InputError(f"mode {self.mode} has no sections; mrope, imrope and vision do", "sections")
        if self.has_sections and not any(self.sections[:3]):
            raise InputError(f"mode {self.mode} needs sections, such as [16, 24, 24]", "sections")
        # After an empty section, ggml's CPU code does not restart the frequencies, though it means to.
        if self.mode == "vision" and any(self.sections[(*self.sections, 0).index(0) :]):
            raise InputError("in mode vision, only the last sections may be empty", "sections")
        return self

    @property
    def has_sections(self) -> bool:
        return self.mode not in ("normal", "neox")

    def output_shape(self, types: Types) -> Shape:
        x = types["x"].shape
        if len(x) < 3:
            raise InputError(f"rope needs x [..., tokens, heads, dim], got {list(x)}", "x")
        n_dims, count = self._n_dims(x[-1]), self.pair_count(x[-1])
        if n_dims % 2 or not 0 < n_dims <= x[-1]:
            raise InputError(f"n_dims = {n_dims} must be even, and from 2 to the last size, {x[-1]}", "x")
        if self.mode == "vision" and 2 * n_dims != x[-1]:
            raise InputError(f"in mode vision, n_dims = {n_dims} must be half the last size, {x[-1]}", "x")
        if sum(self.sections) > x[-1]:
            raise InputError(f"the sections add up to more than the last size, {x[-1]}", "x")
        self._check_positions(types["positions"].shape, x[-3], count)
        factors = types["freq_factors"].shape if "freq_factors" in types else (count,)
        if len(factors) != 1 or factors[0] < count:
            raise InputError(f"expected at least [{count}], got {list(factors)}", "freq_factors")
        return x

    def _check_positions(self, shape: Shape, tokens: int, count: int) -> None:
        allowed: list[Shape] = [(tokens,)]
        if self.has_sections:
            used = int(self.position_rows(count).max()) + 1
            if self.mode == "imrope" and not self._four_sections[3]:
                used = min(used, 3)
            allowed = [*((rows, tokens) for rows in range(used, 5)), (4 * tokens,)]
        if shape not in allowed:
            shapes = " or ".join(str(list(each)) for each in allowed)
            raise InputError(f"this rope needs positions {shapes}, got {list(shape)}", "positions")

    def index_range(self, name: str, types: Types) -> int:
        return max(self.n_ctx_orig or _GENERATED_POSITIONS, types["x"].shape[-3])

    def scalars(self, types: Types) -> dict[str, Any]:
        derived = {"mode": _MODE_NUMBERS[self.mode], "n_dims": self._n_dims(types["x"].shape[-1])}
        if self.has_sections:
            derived |= {f"section_{number}": size for number, size in enumerate(self._four_sections)}
        return {**self.model_dump(exclude={"sections"}), **derived}

    def pair_count(self, dim: int) -> int:
        return dim // 2 if self.mode == "vision" else self._n_dims(dim) // 2

    def position_rows(self, count: int) -> Array:
        """For each of `count` pairs, the row of `positions` that turns it."""
        if not self.has_sections:
            return np.zeros(count, int)
        sections = np.array(self._four_sections)
        place = np.arange(count) % sections.sum()
        if self.mode == "imrope":
            return np.where(place // 3 < sections[place % 3], place % 3, 3)
        return asarray(np.searchsorted(sections.cumsum(), place, side="right"))

    def pair_positions(self, x: Tensors) -> Array:
        """As [tokens, pairs]."""
        tokens, _, dim = x["x"].shape[-3:]
        table = x["positions"].reshape(-1 if tokens else 4, tokens)
        rows = self.position_rows(self.pair_count(dim))
        # ggml turns the pairs that imrope leaves over by a fourth row, and Qwen3-VL by the first.
        return table[np.where(rows < len(table), rows, 0)].T

    def at_rows(self, x: Tensors, index: Index) -> tuple[Self, Tensors]:
        """An op and inputs that give these rows of the output, each as a token of one head."""
        positions = x["positions"].reshape(-1, x["x"].shape[-3])[:, index[-2]]
        rows = {"x": x["x"][index][:, None], "positions": positions if self.has_sections else positions[0]}
        return self, {**x, **rows}

    def input_axes(self, types: Types) -> InputAxes:
        return {"x": (*last_axes(len(types["x"].shape) - 1, 1), None), "positions": (-3,)}

    def tile(self, inputs: Tensors, region: Region, shape: Shape) -> tuple[Self, Tensors]:
        positions = inputs["positions"].reshape(-1, shape[-3])[:, region[-3]]
        return self, {**inputs, "x": inputs["x"][region], "positions": positions}

    def reference(self, x: Tensors) -> Array:
        angles = self._angles(x)
        along, across = self._terms(x["x"], self._gain * np.cos(angles), self._gain * np.sin(angles))
        return asarray(along + across)

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        angles = self._angles(x)
        turn = self._angle_error(angles, arithmetic)
        terms = self._sizes(x["x"], self._gain * np.cos(angles), self._gain * np.sin(angles))
        noise = (arithmetic.function_error + arithmetic.u) * terms + self._sizes(reference, turn * turn, turn)
        noise[..., : 2 * angles.shape[-1]] += arithmetic.underflow
        if arithmetic.intermediate is None:
            return Budget(arithmetic=noise)
        # The sines and cosines may come from a 16-bit table.
        error = arithmetic.intermediate_error(terms)
        subnormal = np.where(terms < arithmetic.intermediate.smallest_normal, error, 0.0)
        return Budget(arithmetic=noise, intermediate=error, correlated_error=subnormal)

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        angles = self._angles(x)
        turn, cos, sin = self._angle_error(angles, arithmetic), np.cos(angles), np.sin(angles)
        # The gain goes into the table, or comes after it.
        for inside, outside in dict.fromkeys([(self._gain, 1.0), (1.0, self._gain)]):
            cosines, sines = (
                arithmetic.round_uncertain_intermediate(
                    inside * own, abs(inside) * (turn * np.abs(slope) + arithmetic.function_error)
                )
                for own, slope in ((cos, sin), (sin, cos))
            )
            along, across = map(at, self._terms(x["x"], outside * cosines.values, outside * sines.values))
            slack = abs(outside) * at(self._sizes(x["x"], asarray(cosines.slack), asarray(sines.slack)))
            # A fused multiply-add leaves one product unrounded.
            for left in (along, arithmetic.round_intermediate(along)):
                for right in (across, arithmetic.round_intermediate(across)):
                    yield Emulation(left + right, slack)

    def _terms(self, values: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
        """The two products that make up each output. An element that is only copied has the first alone."""
        first, second = self._pairs(cos.shape[-1])
        along, across = values.copy(), zeros(values.shape, values)
        along[..., first], across[..., first] = values[..., first] * cos, -values[..., second] * sin
        along[..., second], across[..., second] = values[..., second] * cos, values[..., first] * sin
        return along, across

    def _sizes(self, values: Array, cos: Array, sin: Array) -> Array:
        """The magnitudes of `_terms` together, and 0 where an element is only copied."""
        along, across = self._terms(values, cos, sin)
        along[..., 2 * cos.shape[-1] :] = 0
        return asarray(np.abs(along) + np.abs(across))

    def _angle_error(self, angles: Array, arithmetic: Arithmetic) -> Array:
        count = angles.shape[-1]
        # A frequency is a power with a rounded exponent, or a running product with a rounding for each pair.
        exponents, per_unit = self._exponents(count), count / 2 if self.mode == "vision" else count
        roundings = 4 + exponents * (per_unit + abs(math.log(self.freq_base)))
        reduction = arithmetic.function_error * arithmetic.fast_math
        return asarray(arithmetic.u * roundings * np.abs(angles) + reduction)

    @property
    def _gain(self) -> float:
        return self.attn_factor * (1 - 0.1 * math.log(self.freq_scale) if self.ext_factor else 1)

    def _pairs(self, count: int) -> tuple[slice, slice]:
        if self.mode == "normal":
            return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
        return slice(0, count), slice(count, 2 * count)

    def _n_dims(self, dim: int) -> int:
        return self.n_dims or (dim // 2 if self.mode == "vision" else dim)

    @property
    def _four_sections(self) -> tuple[int, ...]:
        return (*self.sections, 0, 0, 0, 0)[:4]

    def _exponents(self, count: int) -> Array:
        """Each pair's frequency is `freq_base` to the minus this."""
        if self.mode != "vision":
            return np.arange(count) / count
        # Each section starts again from the highest frequency.
        starts = np.cumsum([0, *self.sections])[self.position_rows(count)]
        return asarray((np.arange(count) % sum(self.sections) - starts) / (count / 2))

    def _angles(self, x: Tensors) -> Array:
        """As [tokens, 1, pairs]."""
        dim = x["x"].shape[-1]
        count = self.pair_count(dim)
        frequencies = self.freq_base ** -self._exponents(count)
        if "freq_factors" in x:
            frequencies = frequencies / x["freq_factors"][:count]
        unscaled = self.ext_factor * self._yarn_ramp(count, self._n_dims(dim)) if self.ext_factor else 0.0
        scale = (self.freq_scale * (1 - unscaled) + unscaled) * (-1 if self.inverse else 1)
        return asarray(self.pair_positions(x)[:, None] * (frequencies * scale))

    def _yarn_ramp(self, count: int, n_dims: int) -> Array:
        """1 for pairs that turn `beta_fast` times in the original context, falling to 0 at `beta_slow`."""
        fast, slow = (
            n_dims / 2 * (math.log(self.n_ctx_orig / math.tau) - math.log(turns)) / math.log(self.freq_base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        low, high = float(max(0, math.floor(fast))), float(min(n_dims - 1, math.ceil(slow)))
        return asarray(1 - np.clip((np.arange(count) - low) / max(0.001, high - low), 0, 1))

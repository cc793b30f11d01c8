"""Rotary position embedding, with ggml's parameters."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.errors import InputError
from ulpwatch.ops.base import BudgetedOp, Types
from ulpwatch.tensors.dtypes import Array, Shape, Tensors
from ulpwatch.tensors.parallel import Slicer
from ulpwatch.validation import AnyCase, Finite

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_MODE_NUMBERS = {"normal": 0, "neox": 2}
_GENERATED_POSITIONS = 512


def _mode_name(value: object) -> object:
    return next((name for name, number in _MODE_NUMBERS.items() if number == value), value)


class Rope(BudgetedOp):
    """Rotates pairs among the first `n_dims` of x [..., tokens, heads, dim], and copies the rest."""

    name = "rope"
    inputs: ClassVar[tuple[str, ...]] = ("x", "positions")
    optional_inputs: ClassVar[tuple[str, ...]] = ("freq_factors",)
    side_inputs: ClassVar[tuple[str, ...]] = ("freq_factors",)
    index_inputs: ClassVar[tuple[str, ...]] = ("positions",)

    mode: Annotated[Literal["normal", "neox"], AnyCase, BeforeValidator(_mode_name)] = "normal"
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

    def output_shape(self, types: Types) -> Shape:
        x, positions = types["x"].shape, types["positions"].shape
        if len(x) < 3 or positions != x[-3:-2]:
            raise InputError(
                f"rope needs x [..., tokens, heads, dim] and positions [tokens], got {list(x)} and "
                f"{list(positions)}"
            )
        rotated = self.n_dims or x[-1]
        if rotated % 2 or not 0 < rotated <= x[-1]:
            raise InputError(f"n_dims = {rotated} must be even, and from 2 to the last size, {x[-1]}", "x")
        factors = types["freq_factors"].shape if "freq_factors" in types else (rotated,)
        if len(factors) != 1 or factors[0] < rotated // 2:
            raise InputError(f"expected at least [{rotated // 2}], got {list(factors)}", "freq_factors")
        return x

    def index_range(self, name: str, types: Types) -> int:
        return max(self.n_ctx_orig or _GENERATED_POSITIONS, types["positions"].size)

    def scalars(self, types: Types) -> dict[str, Any]:
        derived = {"mode": _MODE_NUMBERS[self.mode], "n_dims": self.n_dims or types["x"].shape[-1]}
        return {**super().scalars(types), **derived}

    def reference(self, x: Tensors) -> Array:
        angles = self._angles(x)
        along, across = self._terms(x["x"], self._gain * np.cos(angles), self._gain * np.sin(angles))
        return np.asarray(along + across)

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
            slack = abs(outside) * at(self._sizes(x["x"], np.asarray(cosines.slack), np.asarray(sines.slack)))
            # A fused multiply-add leaves one product unrounded.
            for left in (along, arithmetic.round_intermediate(along)):
                for right in (across, arithmetic.round_intermediate(across)):
                    yield Emulation(left + right, slack)

    def _terms(self, values: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
        """The two products that make up each output. An element that is only copied has the first alone."""
        first, second = self._pairs(cos.shape[-1])
        along, across = values.copy(), np.zeros(values.shape)
        along[..., first], across[..., first] = values[..., first] * cos, -values[..., second] * sin
        along[..., second], across[..., second] = values[..., second] * cos, values[..., first] * sin
        return along, across

    def _sizes(self, values: Array, cos: Array, sin: Array) -> Array:
        """The magnitudes of `_terms` together, and 0 where an element is only copied."""
        along, across = self._terms(values, cos, sin)
        along[..., 2 * cos.shape[-1] :] = 0
        return np.asarray(np.abs(along) + np.abs(across))

    def _angle_error(self, angles: Array, arithmetic: Arithmetic) -> Array:
        count = angles.shape[-1]
        # A frequency is a power with a rounded exponent, or a running product with a rounding for each pair.
        roundings = 4 + np.arange(count) * (1 + abs(math.log(self.freq_base)) / count)
        reduction = arithmetic.function_error * arithmetic.fast_math
        return np.asarray(arithmetic.u * roundings * np.abs(angles) + reduction)

    @property
    def _gain(self) -> float:
        return self.attn_factor * (1 - 0.1 * math.log(self.freq_scale) if self.ext_factor else 1)

    def _pairs(self, count: int) -> tuple[slice, slice]:
        if self.mode == "neox":
            return slice(0, count), slice(count, 2 * count)
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)

    def _angles(self, x: Tensors) -> Array:
        """As [tokens, 1, pairs]."""
        count = (self.n_dims or x["x"].shape[-1]) // 2
        frequencies = self.freq_base ** (-np.arange(count) / count)
        if "freq_factors" in x:
            frequencies = frequencies / x["freq_factors"][:count]
        unscaled = self.ext_factor * self._yarn_ramp(count) if self.ext_factor else 0.0
        scale = self.freq_scale * (1 - unscaled) + unscaled
        return np.asarray(x["positions"][:, None, None] * (frequencies * scale))

    def _yarn_ramp(self, count: int) -> Array:
        """1 for pairs that turn `beta_fast` times in the original context, falling to 0 at `beta_slow`."""
        fast, slow = (
            count * (math.log(self.n_ctx_orig / math.tau) - math.log(turns)) / math.log(self.freq_base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        low, high = float(max(0, math.floor(fast))), float(min(2 * count - 1, math.ceil(slow)))
        return np.asarray(1 - np.clip((np.arange(count) - low) / max(0.001, high - low), 0, 1))

"""What a correct quantiser may give. docs/reference/ops.md lists the recipes and the freedoms.

Each output has a few right answers. Its expected value is the kernel's own where that is one of them, and
otherwise the plainest.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.block_formats import Block, sized_block
from ulpwatch.ops.quantize import Quantize, Recipe, as_matrices
from ulpwatch.tensors.dtypes import (
    DTYPES,
    FORMATS,
    Array,
    DType,
    Index,
    Tensors,
    dtype_of,
    integer_range,
    is_integer,
    widen,
)
from ulpwatch.tensors.layout import row_major_pieces
from ulpwatch.tensors.rounding import round_to, spacing

# Rounds a number of steps to a whole one.
Rounding = Callable[[Array], Array]
# The least and the greatest value of one way to compute something.
Interval = tuple[Array, Array]

_HALVES = (DTYPES["float16"], DTYPES["bfloat16"])
# What a few float32 steps may lose, an approximate reciprocal among them.
_SLACK = 2.0**-21
# A float32 logarithm rounds to a whole number from this near to a power of two.
_LOG_SLACK = 2.0**-18
# Nearly every kernel keeps its scale above some epsilon. It need not be declared if it is this small, both
# by itself and as a share of the tensor's largest scale, and leaves something of every block.
_LARGEST_EPSILON = 2.0**-17
_LARGEST_EPSILON_SHARE = 2.0**-8
# One as small as the usual 1e-10 and 1e-12 may turn a block into zeros.
_HARMLESS_EPSILON = 2.0**-33
_SMALLEST_POWER = 2.0**-127
# The blocks on which every epsilon is tried.
_PROBES = 24
_PIECE_ELEMENTS = 2**20


@dataclass(frozen=True)
class Quantisation:
    """One call of a quantiser. `outputs` are decoded, and `stored` is a declared dtype between steps."""

    op: Quantize
    inputs: Tensors
    outputs: Tensors
    stored: DType | None = None

    def expected(self, name: str) -> Array:
        """The nearest right answer for this output, in its shape."""
        if "tensor_scale" in self.inputs and not 0 < self.tensor_scale < math.inf:
            raise InputError(
                f"expected a positive, finite number, got {self.tensor_scale:g}", "inputs.tensor_scale"
            )
        if "tensor_scale" in self.outputs and not self.judged.all():
            raise InputError(
                "every block depends on tensor_scale, which has no right value once x holds a NaN or an "
                "infinity, so there is nothing to judge",
                "inputs.x",
            )
        if self.recipe == "minmax" and (self.op.qmax or not is_integer(self.element)):
            raise InputError('a zero point from "minmax" needs integer values, and takes no qmax', "params")
        compute = {"out": self._values, "scale": self.scales, "zero": self.zeros}.get(
            name, self._tensor_scale
        )
        return compute().reshape(self.outputs[name].shape)

    @cached_property
    def x(self) -> Array:
        """As matrices, in its own dtype."""
        return self.inputs["x"].reshape(as_matrices(self.inputs["x"].shape))

    @cached_property
    def block(self) -> Block:
        return sized_block(self.op.block, self.x.shape)

    @property
    def element(self) -> DType:
        return dtype_of(self.outputs["out"])

    @cached_property
    def recipe(self) -> Recipe:
        if self.op.recipe:
            return self.op.recipe
        if "zero" in self.outputs:
            return "minmax"
        return "floor" if self.scale_dtype == DTYPES["float8_e8m0fnu"] else "absmax"

    @cached_property
    def limits(self) -> tuple[float, float]:
        if is_integer(self.element):
            return integer_range(self.element)
        return -FORMATS[self.element].largest, FORMATS[self.element].largest

    @property
    def qmax(self) -> float:
        """The number of scales that a block's range is made to span."""
        low, high = self.limits
        return self.op.qmax or high - (low if self.recipe == "minmax" else self._middle)

    @cached_property
    def scale(self) -> Array:
        return self._on_grid("scale", 1.0)

    def with_output(self, name: str, values: Array) -> "Quantisation":
        """The call as if the kernel had stored these values."""
        return replace(self, outputs={**self.outputs, name: round_to(values, dtype_of(self.outputs[name]))})

    @cached_property
    def zero(self) -> Array:
        return self._on_grid("zero", self._middle)

    @cached_property
    def tensor_scale(self) -> float:
        given = {**self.inputs, **self.outputs}.get("tensor_scale")
        return 1.0 if given is None else float(widen(given).item())

    @cached_property
    def extremes(self) -> Interval:
        return self._reduced(np.minimum), self._reduced(np.maximum)

    @cached_property
    def judged(self) -> Array:
        """The blocks that have a right answer. Kernels differ on those that hold a NaN or an infinity."""
        low, high = self.extremes
        if "scale" not in self.outputs:
            # With a given scale, each element stands alone.
            return ~np.isnan(self._reduced(np.fmax))
        return np.asarray(np.isfinite(high - low))

    @cached_property
    def lost(self) -> Array:
        """The blocks that are not zero, but of which a correct kernel keeps nothing."""
        return self._wiped_by(self.scales() if "scale" in self.outputs else self.scale)

    @cached_property
    def live(self) -> Array:
        """The judged blocks that are not zero."""
        return np.asarray(self.judged & (self._peaks > 0))

    @cached_property
    def spans(self) -> Array:
        """The range of each block, zero included."""
        low, high = np.minimum(self.extremes[0], 0), np.maximum(self.extremes[1], 0)
        return np.asarray(high - low if self.recipe == "minmax" else np.maximum(high, -low))

    def scales(self, rounding: Rounding = np.rint) -> Array:
        accepted = self._fits_scale(self.spans, self._added, rounding) | self._leaves_out_zero
        # Any scale dequantises zeros correctly.
        accepted |= (self.spans == 0) & np.isfinite(self.scale) & (self.scale >= 0)
        return np.where(accepted, self.scale, self._meant_scales)

    @property
    def usual_epsilons(self) -> list[float]:
        """The round numbers that kernels add, to the scale or to the range, in units of the scale."""
        # Among the few values of a narrow scale, more of them would fit some fault.
        digits = range(1, 10 if FORMATS[self.scale_dtype].bits > 16 else 2)
        numbers = [float(f"{digit}e-{power}") for digit in digits for power in range(1, 31)]
        numbers += [2 * FORMATS[dtype].unit_roundoff for dtype in (DTYPES["float32"], *self._narrow)]
        numbers = self._with_narrowed(numbers)
        return [*numbers, *(x / self.qmax / (self.tensor_scale or 1) for x in numbers)]

    def added_epsilon(self, candidates: Sequence[float]) -> float:
        """The candidate that, added to every scale, fits nearly all and more than none does. Or else 0."""
        if not (self._is_ratio and any(candidates)):
            return 0.0
        ranges = [self.spans[self.live]]
        if self.recipe == "minmax":
            ranges.append((self.extremes[1] - self.extremes[0])[self.live])
        scale = self.scale[self.live]

        def fit(added: Array | float, blocks: Array | slice = slice(None)) -> Array:
            each = [_within(scale[blocks], self._stored(x[blocks], added), np.array(False)) for x in ranges]
            return np.asarray(np.any(each, 0))

        without = fit(0.0)
        if without.all():
            return 0.0
        groups = np.flatnonzero(without), np.flatnonzero(~without)
        probes = np.concatenate([x[:: len(x) // _PROBES + 1] for x in groups])
        counts = fit(np.array(candidates)[:, None], probes).sum(1)
        likeliest = [candidates[i] for i in np.argsort(-counts, kind="stable")[:4]]
        shares = {x: fit(x).mean() for x in likeliest if counts.max() >= 0.75 * len(probes)}
        return max(
            (x for x in shares if shares[x] > max(without.mean(), 0.9)), key=shares.__getitem__, default=0.0
        )

    def zeros(self) -> Array:
        """The zero points may follow from the kernel's own scales, or from the right ones."""
        if self.recipe != "minmax":
            return np.where(self.judged, self.plain_zeros, self.zero)
        (bottom, top), dtype = self.limits, dtype_of(self.outputs["zero"])

        def ways() -> Iterator[Interval]:
            for divisor in (*self._divisors(self.scale), *self._divisors(self.scales())):
                for low, high in self._quotients(-self._starts, divisor, np.array(float(bottom))):
                    if is_integer(dtype):
                        yield self._whole_zeros(low), self._whole_zeros(high)
                        continue
                    yield _rounded(low, dtype), _rounded(high, dtype)
                    yield from ((_rounded(self._whole_zeros(x), dtype),) * 2 for x in (low, high))

        free = ~self.judged | ((self.spans == 0) & (bottom <= self.zero) & (self.zero <= top))
        return np.where(_within(self.zero, ways(), free), self.zero, self.plain_zeros)

    @cached_property
    def plain_zeros(self) -> Array:
        if self.recipe != "minmax":
            return np.full_like(self.zero, self._middle)
        steps = np.where(self._starts == 0, 0.0, self._starts / (self.scales() * self.tensor_scale))
        return self._whole_zeros(self.limits[0] - steps)

    def values_at(self, index: Index, actual: Array, scale: Array, zero: Array, rounding: Rounding) -> Array:
        """The nearest right values of these elements of x, given the scales and zeros of all blocks."""
        x, zero = widen(self.x[index]), self.at(zero, index)
        divisors = (self.at(divisor, index) for divisor in self._divisors(scale))
        # A fractional zero point may have been stored narrower than it was used.
        form = FORMATS.get(dtype_of(self.outputs["zero"])) if "zero" in self.outputs else None
        slack = np.where(zero % 1, spacing(zero, form) / 2, 0.0) if form else 0.0
        ends = (
            (self._to_element(low - slack, rounding), self._to_element(high + slack, rounding))
            for divisor in divisors
            for low, high in self._quotients(x, divisor, zero)
        )
        # A symmetric kernel may clamp to its qmax, and so never use an integer's most negative value.
        low, high = self._middle - math.ceil(self.qmax), self._middle + math.ceil(self.qmax)
        if self.recipe != "minmax":
            ends = ((np.minimum(least, high), np.maximum(most, low)) for least, most in ends)
        own = self.at(scale, index) * self.tensor_scale
        # Whatever a scale of zero multiplies, the result is the same.
        accepted = ((own == 0) & np.isfinite(actual)) | np.isnan(x) | ~self.at(self.judged, index)
        # Infinity may saturate, or stay what the dtype makes of it.
        accepted |= np.isinf(x) & (np.isnan(actual) | (actual == x))
        plain = self._to_element(np.where(x == 0, 0.0, x / own) + zero, rounding)
        return np.where(_within(actual, ends, accepted), actual, plain)

    def at(self, by_block: Array, index: Index) -> Array:
        """The value of each element's block."""
        places = (*index[:-2], index[-2] // self.block[0], index[-1] // self.block[1])
        return np.asarray(by_block[places] if by_block.size > 1 else np.full(len(index[0]), by_block.item()))

    def _values(self) -> Array:
        actual, expected = self.outputs["out"].reshape(self.x.shape), np.empty(self.x.shape)
        for start, piece in row_major_pieces(self.x.shape, _PIECE_ELEMENTS):
            index = np.unravel_index(np.arange(start, start + expected[piece].size), self.x.shape)
            x, found = (widen(tensor[piece]).ravel() for tensor in (self.x, actual))
            expected.reshape(-1)[start : start + x.size] = self._nearest_values(index, x, found)
        return expected

    def _nearest_values(self, index: Index, x: Array, actual: Array) -> Array:
        def nearest(chosen: Array, scale: Array, zero: Array) -> Array:
            return self.values_at(tuple(axis[chosen] for axis in index), actual[chosen], scale, zero, np.rint)

        steps = x / (self.at(self.scale, index) * self.tensor_scale) + self.at(self.zero, index)
        expected = self._to_element(steps, np.rint)
        if (unequal := expected != actual).any():
            expected[unequal] = nearest(unequal, self.scale, self.zero)
        # If the stored scales or zeros are wrong, values that fit the right ones are not blamed as well.
        if (unequal := expected != actual).any() and self._has_wrong_blocks:
            fits = nearest(unequal, self._meant_scales, self.plain_zeros)
            expected[unequal] = np.where(fits == actual[unequal], fits, expected[unequal])
        return expected

    @cached_property
    def _has_wrong_blocks(self) -> bool:
        return "scale" in self.outputs and bool(
            np.any(self.scales() != self.scale)
            or ("zero" in self.outputs and np.any(self.zeros() != self.zero))
        )

    def _tensor_scale(self) -> Array:
        """NVFP4's second level, which brings the largest block's scale to the top of its dtype."""
        actual, dtype = widen(self.outputs["tensor_scale"]), dtype_of(self.outputs["tensor_scale"])
        span, top = self.spans.max(), self.qmax * FORMATS[self.scale_dtype].largest
        ways = list(self._ratios(np.array(span), top))
        ends = ((_rounded(x * (1 - _SLACK), dtype), _rounded(x * (1 + _SLACK), dtype)) for x in ways)
        free = np.asarray((span == 0) & np.isfinite(actual))
        return np.where(_within(actual, ends, free), actual, _rounded(ways[0], dtype))

    def _fits_scale(self, spans: Array, added: float, rounding: Rounding = np.rint) -> Array:
        return _within(self.scale, self._stored(spans, added, rounding), ~self.judged)

    def _stored(self, spans: Array, added: Array | float, rounding: Rounding = np.rint) -> Iterator[Interval]:
        """The right scales of a kernel that adds this epsilon, or else may stop at one."""
        form = FORMATS[self.scale_dtype]

        def stored(values: Array) -> Array:
            step = spacing(values, form)
            return _rounded(rounding(values / step) * step, self.scale_dtype)

        def ways() -> Iterator[Interval]:
            yield from self._scale_ways(spans + added * self.qmax * self.tensor_scale if adds else spans)
            # Only with 16-bit steps does it matter whether the range or the scale gets the epsilon.
            for low, high in self._scale_ways(spans) if adds and self._narrow else ():
                yield low + added, high + added
                yield from ((_rounded(low + added, x), _rounded(high + added, x)) for x in self._narrow)

        adds = bool(np.any(added))
        for floor in self._format_floors if adds else self._floors:
            for low, high in ways():
                yield stored(np.maximum(low, floor)), stored(np.maximum(high, floor))

    def _scale_ways(self, spans: Array) -> Iterator[Interval]:
        """The scales before they are stored. The first way's middle is the plain answer."""
        if self._is_ratio:
            for ratio in self._ratios(spans, self.qmax):
                own = ratio / self.tensor_scale
                for x in (own, *(_rounded(own, dtype) for dtype in self._narrow if self.tensor_scale != 1)):
                    yield x * (1 - _SLACK), x * (1 + _SLACK)
            return
        spans = spans / self.tensor_scale
        slack = {"floor": 1 + _LOG_SLACK, "even": 1.0}.get(self.recipe, 1 - _LOG_SLACK)
        for power in (self._power(spans), self._power(spans * slack)):
            yield power, power

    def _power(self, spans: Array) -> Array:
        """The power of two that the recipe gives."""
        if self.recipe == "even":
            spans = spans + 2.0 ** np.floor(np.log2(spans)) * self._half_step_at_top
        if self.recipe == "rceil":
            exponents = np.ceil(np.log2(spans / self.qmax))
        else:
            whole = np.ceil if self.recipe == "ceil" else np.floor
            exponents = whole(np.log2(spans)) - math.floor(math.log2(self.qmax))
        return np.asarray(np.clip(np.exp2(exponents), _SMALLEST_POWER, 1 / _SMALLEST_POWER))

    @property
    def _half_step_at_top(self) -> float:
        """Half a step of the elements in their highest binade, as a share of its start."""
        if is_integer(self.element):
            return 2.0 ** -math.floor(math.log2(self.qmax)) / 2
        return FORMATS[self.element].unit_roundoff

    def _ratios(self, spans: Array, top: float) -> Iterator[Array]:
        """spans / top, and what 16-bit steps make of it, directly or by way of its reciprocal."""
        yield spans / top
        for dtype in self._narrow:
            span = _rounded(spans, dtype)
            inverses = _rounded(top / span, dtype), _rounded(_rounded(1 / span, dtype) * top, dtype)
            for ratio in (span / top, *(1 / inverse for inverse in inverses)):
                yield ratio
                yield _rounded(ratio, dtype)

    def _quotients(self, x: Array, divisor: Array, zero: Array) -> Iterator[Interval]:
        """x / divisor + zero, and what 16-bit steps make of it."""

        def around(ratio: Array) -> Interval:
            ratio = np.where(x == 0, 0.0, ratio)
            slack = np.where(np.isfinite(ratio), _SLACK * (np.abs(ratio) + np.abs(zero)), 0.0)
            return ratio - slack, ratio + slack

        low, high = around(x / divisor)
        yield low + zero, high + zero
        for dtype in self._narrow:
            for ratio in (x / divisor, x / _rounded(divisor, dtype), x * _rounded(1 / divisor, dtype)):
                low, high = around(ratio)
                yield low + zero, high + zero
                low, high = _rounded(low, dtype), _rounded(high, dtype)
                yield around(low)[0] + zero, around(high)[1] + zero
                if np.any(zero):
                    low, high = _rounded(low + zero, dtype), _rounded(high + zero, dtype)
                    yield low - _SLACK, high + _SLACK

    def _divisors(self, scale: Array) -> Iterator[Array]:
        """What a kernel that stores these scales may have divided by."""
        yield scale * self.tensor_scale
        if np.any(tiny := scale == _SMALLEST_POWER):
            # That is a subnormal float32, which torchao replaces by the smallest normal one, or by 1.
            yield from (np.where(tiny, other, scale) * self.tensor_scale for other in (2 * scale, 1.0))
        halves = {self.scale_dtype, *self._narrow} & set(_HALVES)
        if not halves or not self._is_ratio or "scale" not in self.outputs:
            return
        spans = np.where(self._leaves_out_zero, self.extremes[1] - self.extremes[0], self.spans)
        for ratio in self._ratios(spans + self._added * self.qmax * self.tensor_scale, self.qmax):
            stored = np.any([_rounded(ratio / self.tensor_scale, dtype) == scale for dtype in halves], 0)
            if np.any(stored & (ratio != scale)):
                yield np.where(stored, ratio, scale * self.tensor_scale)

    def _to_element(self, values: Array, rounding: Rounding) -> Array:
        values = np.clip(values, *self.limits)
        step = 1.0 if is_integer(self.element) else spacing(values, FORMATS[self.element])
        return np.asarray(rounding(values / step) * step)

    @cached_property
    def plain_scales(self) -> Array:
        low, high = next(self._scale_ways(self.spans))
        return _rounded(np.maximum((low + high) / 2, self.op.min_scale or 0.0), self.scale_dtype)

    @cached_property
    def _meant_scales(self) -> Array:
        """The plain scales, with the kernel's epsilon if it adds one."""
        if not self._added:
            return self.plain_scales
        return _rounded(self.spans / self.qmax / self.tensor_scale + self._added, self.scale_dtype)

    @cached_property
    def _floors(self) -> list[float]:
        """The values below which a kernel may not let its scales fall."""
        if self.op.min_scale is not None:
            return [self.op.min_scale * (1 + sign * _SLACK) for sign in (0, -1, 1)]
        epsilon = float(np.min(self.scale, where=self.live, initial=np.inf))
        is_free = self._is_ratio and self._is_negligible(epsilon, np.maximum(self.plain_scales, epsilon))
        return [*self._format_floors, *([epsilon] if is_free else [])]

    @cached_property
    def _format_floors(self) -> list[float]:
        """The floors that only keep a scale within a dtype's range."""
        form = FORMATS[self.scale_dtype]
        # torchao stops at the smallest normal number of a float8 scale, or else of x.
        normal = (form if form.bits == 8 else FORMATS[dtype_of(self.inputs["x"])]).smallest_normal
        floors = [0.0, form.smallest_subnormal]
        if not self._is_ratio:
            return [*floors, 2 * _SMALLEST_POWER]
        return [*floors, normal] if form.bits == 8 or normal < 2.0**-13 else floors

    @cached_property
    def _added(self) -> float:
        """The epsilon that the kernel adds to every scale, if it is declared or negligible."""
        if self.op.min_scale is not None:
            return self.added_epsilon(self._with_narrowed([self.op.min_scale]))
        epsilon = self.added_epsilon([x for x in self.usual_epsilons if x <= self._largest_epsilon])
        return epsilon if epsilon and self._is_negligible(epsilon, self.plain_scales + epsilon) else 0.0

    def _with_narrowed(self, numbers: list[float]) -> list[float]:
        """PyTorch's CPU rounds a number to the dtype of the tensor to which it is added."""
        narrowed = (x for dtype in self._narrow for x in _rounded(np.array(numbers), dtype).tolist())
        return [*numbers, *filter(None, narrowed)]

    @cached_property
    def _largest_epsilon(self) -> float:
        largest = float(np.max(self.plain_scales, where=self.judged, initial=0.0))
        return min(_LARGEST_EPSILON, _LARGEST_EPSILON_SHARE * largest)

    def _is_negligible(self, epsilon: float, scales: Array) -> bool:
        """Whether the epsilon, which leads to these scales, needs no declaration."""
        if not epsilon <= self._largest_epsilon:
            return False
        return epsilon <= _HARMLESS_EPSILON or not np.any(
            self._wiped_by(scales) & ~self._wiped_by(self.plain_scales)
        )

    def _wiped_by(self, scales: Array) -> Array:
        """The blocks that are not zero, but of which these scales leave nothing."""
        own = scales * self.tensor_scale
        smallest = 1.0 if is_integer(self.element) else FORMATS[self.element].smallest_subnormal
        return np.asarray(self.live & ~((own > 0) & (self._peaks / own > smallest / 2)))

    @cached_property
    def _leaves_out_zero(self) -> Array:
        """The blocks of one sign whose scale spans only their values. Their zero point is out of range."""
        spans = self.extremes[1] - self.extremes[0]
        possible = (spans > 0) & (spans < self.spans) & (self.recipe == "minmax")
        if not possible.any():
            return np.asarray(possible)
        own, widened = (self._fits_scale(x, self._added) for x in (spans, self.spans))
        return np.asarray(possible & own & ~widened)

    @cached_property
    def _starts(self) -> Array:
        """Where each block's range begins."""
        return np.where(self._leaves_out_zero, self.extremes[0], np.minimum(self.extremes[0], 0))

    def _whole_zeros(self, zeros: Array) -> Array:
        return np.where(self._leaves_out_zero, np.rint(zeros), np.clip(np.rint(zeros), *self.limits))

    @cached_property
    def _narrow(self) -> list[DType]:
        """The 16-bit dtypes in which steps may be computed, as plain PyTorch does for a 16-bit x."""
        return [dtype for dtype in _HALVES if dtype in (dtype_of(self.inputs["x"]), self.stored)]

    @property
    def _is_ratio(self) -> bool:
        """Whether the scale is a range over qmax, and not a power of two."""
        return self.recipe in ("absmax", "minmax")

    @cached_property
    def _peaks(self) -> Array:
        """Each block's largest magnitude, NaNs aside."""
        low, high = self.extremes if "scale" in self.outputs else map(self._reduced, (np.fmin, np.fmax))
        return np.asarray(np.maximum(high, -low))

    @property
    def _middle(self) -> int:
        """The value that stands for zero where no zero point is computed."""
        return int(self.limits[1] + 1) // 2 if self.limits[0] == 0 else 0

    @property
    def scale_dtype(self) -> DType:
        return dtype_of(self.outputs["scale"]) if "scale" in self.outputs else DTYPES["float32"]

    def _on_grid(self, name: str, default: float) -> Array:
        grid = self.op.grid(self.x.shape)
        return (
            widen(self.outputs[name]).reshape(grid) if name in self.outputs else np.full(grid, float(default))
        )

    def _reduced(self, ufunc: np.ufunc) -> Array:
        if self.op.block == (-1, -1):
            return widen(np.asarray(ufunc.reduce(self.x, None))).reshape(1, 1)
        result = self.x
        for axis in (-1, -2):
            result = ufunc.reduceat(result, np.arange(0, result.shape[axis], self.block[axis]), axis)
        return widen(result)


def _rounded(values: Array, dtype: DType) -> Array:
    return widen(round_to(np.asarray(values), dtype))


def _within(actual: Array, intervals: Iterable[Interval], accepted: Array) -> Array:
    """A mask of the elements that are accepted already, or lie in one of the intervals."""
    for low, high in intervals:
        accepted = accepted | ((low <= actual) & (actual <= high))
        if accepted.all():
            break
    return accepted

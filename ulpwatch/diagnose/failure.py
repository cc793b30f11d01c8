"""A failed comparison, and the bounded number of its elements that diagnosis examines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpwatch.reference import Reference
from ulpwatch.report.model import Report
from ulpwatch.rules.base import ElementRule
from ulpwatch.tensors.blocks import Block, make_block
from ulpwatch.tensors.dtypes import Array, DType, Index, Shape, dtype_of, format_of, is_integer
from ulpwatch.tensors.layout import folded_shape
from ulpwatch.tensors.rounding import spacing

# A tensor up to this size is examined whole.
_MAX_WHOLE = 2**17
# Of a larger tensor, this many elements are drawn from the heatmap's cells that hold errors, and this many
# from anywhere.
_FROM_HOT_CELLS = 2**15
_FROM_ANYWHERE = 2**13
# With no element rule, errors within this factor of the largest count as wrong.
_GROSS_RATIO = 64


@dataclass(frozen=True)
class Elements:
    """Some elements of the output with their references. `numbers` are their row-major positions.

    An element is wrong if one of `rules`, the element rules that failed, rejects it. If only a test of the
    whole tensor failed, it is wrong if its error is above `gross_error`.
    """

    numbers: Array
    # The output in its own dtype. `actual` is its float64 form.
    raw_actual: Array
    expected: Array
    aux_tensors: Mapping[str, Array]
    rules: Sequence[ElementRule]
    gross_error: float

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, chosen: Array) -> "Elements":
        aux_tensors = {name: aux[chosen] for name, aux in self.aux_tensors.items()}
        return replace(
            self,
            numbers=self.numbers[chosen],
            raw_actual=self.raw_actual[chosen],
            expected=self.expected[chosen],
            aux_tensors=aux_tensors,
        )

    def balanced_subset(self, most: int) -> Array:
        """The indices of up to `most` of these elements, about half of them wrong."""
        if len(self) <= most:
            return np.arange(len(self))
        wrong = random_subset(np.flatnonzero(self.wrong), most // 2)
        return sorted_unique(np.concatenate([wrong, random_subset(np.arange(len(self)), most - len(wrong))]))

    @property
    def dtype(self) -> DType:
        return self.raw_actual.dtype

    @property
    def actual(self) -> Array:
        return self.block.wide_actual

    @property
    def reference(self) -> Array:
        return self.block.wide_expected

    @cached_property
    def block(self) -> Block:
        return make_block(self.raw_actual, self.expected, self.aux_tensors)

    @cached_property
    def wrong(self) -> Array:
        if self.rules:
            return ~self._accepted(self.block)
        gross_error = self.block.error > np.maximum(self.gross_error, 4 * self.allowance)
        return np.asarray(np.where(self.block.finite, gross_error, ~self.block.same))

    @cached_property
    def half_step(self) -> Array:
        return ulp_at(self.actual, self.dtype) / 2

    @cached_property
    def allowance(self) -> Array:
        """The error that a correct kernel may have at each element. Diagnosis measures errors in these units.

        With no error model, a small element is assumed to have cancelled from values of typical size.
        """
        size, noise = np.abs(self.reference), self.aux_tensors.get("noise")
        half_step = (
            ulp_at(size if noise is not None else np.maximum(size, finite_median(size)), self.dtype) / 2
        )
        allowance = np.maximum(half_step, self.half_step) + (0 if noise is None else 2 * noise)
        return np.asarray(np.maximum(allowance, np.finfo(np.float64).smallest_subnormal))

    @cached_property
    def excess(self) -> Array:
        """The error that rounding the output does not account for, in allowances."""
        return np.where(self.block.same, 0.0, self.beyond_rounding(self.block.error))

    @cached_property
    def typical_error(self) -> float:
        return finite_median(self.block.error)

    def beyond_rounding(self, error: Array) -> Array:
        """What is left of `error` after half a step of the output, in allowances."""
        # Capped, so that squares and sums stay finite; fmin gives a NaN the cap too.
        return np.asarray(np.fmin(np.maximum(error - self.half_step, 0) / self.allowance, 1e30))

    def close_to(self, prediction: Array) -> Array:
        """A mask of the elements that would be right if `prediction` were the reference."""
        block = make_block(self.raw_actual, prediction, self.aux_tensors)
        error = np.where(self.block.finite, self.block.error, 0.0)
        # A fault that follows the rounding of the output rounds a second time, and no fit is exact.
        allowed = (
            self.allowance
            + np.minimum(2 * self.allowance, error / 2)
            + np.maximum(error, self.typical_error) / 512
        )
        if "noise" in self.aux_tensors:
            # A kernel's noise grows with the values that it really computed.
            grown = np.fmin(self.allowance * np.abs(prediction / self.reference), error / 32)
            return np.asarray(block.same | (block.error <= np.maximum(allowed, grown)))
        # The rule may be tighter than a correct kernel, so what is left may also be small beside the error.
        small = self.allowance * max(
            finite_median(self.excess[self.wrong & self.block.finite]) / 32, 0 if self.rules else 4
        )
        close = block.same | (block.error <= np.maximum(allowed, small))
        return np.asarray(close | self._accepted(block) if self.rules else close)

    def _accepted(self, block: Block) -> Array:
        return np.asarray(np.logical_and.reduce([rule.judge(block)[1] for rule in self.rules]))


@dataclass(frozen=True)
class Failure:
    """A failed output with its report and its reference.

    If only a sample was judged, `index` has its coordinates, and the reference holds just those elements.
    With `only_gross`, the rules are ignored and only the largest errors count as wrong.
    """

    report: Report
    actual: Array
    reference: Reference
    index: Index | None
    only_gross: bool = False

    @property
    def shape(self) -> Shape:
        return self.actual.shape or (1,)

    @cached_property
    def rules(self) -> list[ElementRule]:
        """The element rules that rejected something."""
        pairs = zip(self.reference.rules, self.report.checks, strict=True)
        failed = [rule for rule, verdict in pairs if isinstance(rule, ElementRule) and verdict.failures]
        return [] if self.only_gross else failed

    @cached_property
    def elements(self) -> Elements:
        """The elements to examine: all of a small tensor, or a sample that favours the wrong ones."""
        if self.index is not None:
            return self.at(
                sorted_unique(np.concatenate([random_subset(self._judged[0], _FROM_HOT_CELLS), self.worst]))
            )
        if self.actual.size <= _MAX_WHOLE:
            return self.at(np.arange(self.actual.size))
        anywhere = np.random.default_rng(0).integers(self.actual.size, size=_FROM_ANYWHERE)
        return self.at(sorted_unique(np.concatenate([self._in_hot_cells(), anywhere, self.worst])))

    @cached_property
    def weights(self) -> Array:
        """How many of the tensor's elements each of `elements` represents."""
        if self.index is not None or len(self.elements) == self.actual.size:
            return np.full(len(self.elements), self.actual.size / len(self.elements))
        rows, columns = np.divmod(self.elements.numbers, self.shape[-1])
        height, width = self.report.heatmap.cell_shape
        hot = self._hot_cells[rows // height, columns // width]
        area = min(int(np.count_nonzero(self._hot_cells)) * height * width, self.actual.size)
        return np.where(hot, area / max(hot.sum(), 1), max(self.actual.size - area, 1) / max((~hot).sum(), 1))

    @cached_property
    def has_all_wrong(self) -> bool:
        """Whether `elements` holds every wrong element of the tensor."""
        rejected = sum(check.failures or 0 for check in self.report.checks)
        found = (
            self.index is None
            and not self.only_gross
            and 0 < rejected <= np.count_nonzero(self.elements.wrong)
        )
        return bool(found or len(self.elements) == self.actual.size)

    @cached_property
    def worst(self) -> Array:
        """The numbers of the report's mismatches."""
        places = [np.ravel_multi_index(entry.index or (0,), self.shape) for entry in self.report.mismatches]
        return np.array(places, np.intp)

    def was_judged(self, numbers: Array) -> Array:
        if self.index is None:
            return np.ones(numbers.shape, bool)
        judged = self._judged[0]
        return np.asarray(judged[np.minimum(np.searchsorted(judged, numbers), len(judged) - 1)] == numbers)

    def at(self, numbers: Array) -> Elements:
        """The elements with these row-major numbers, all of which must have been judged."""
        index = np.unravel_index(numbers, self.shape)
        own = index if self.index is None else self._judged[1][np.searchsorted(self._judged[0], numbers)]
        aux_tensors = {name: _take(aux, own) for name, aux in self.reference.aux_tensors.items()}
        raw_actual, expected = _take(self.actual, index), _take(self.reference.expected, own)
        return Elements(
            numbers, raw_actual, expected, aux_tensors, self.rules, self.report.stats.max_abs / _GROSS_RATIO
        )

    @cached_property
    def _judged(self) -> tuple[Array, Array]:
        """For a sampled check: the sorted numbers of a bounded part of the sample, and their places in it."""
        assert self.index is not None
        count = len(self.index[0])
        places = (
            np.arange(count)
            if count <= _MAX_WHOLE
            else np.random.default_rng(0).integers(count, size=_MAX_WHOLE)
        )
        places = sorted_unique(np.concatenate([places, self._places_of_worst(self.index)]))
        numbers = np.ravel_multi_index(tuple(axis[places] for axis in self.index), self.shape)
        order = np.argsort(numbers)
        return numbers[order], places[order]

    def _places_of_worst(self, index: Index) -> Array:
        found = []
        for first in range(0, len(index[0]), _MAX_WHOLE):
            numbers = np.ravel_multi_index(
                tuple(axis[first : first + _MAX_WHOLE] for axis in index), self.shape
            )
            found.append(first + np.flatnonzero(np.isin(numbers, self.worst, kind="sort")))
        return np.concatenate(found)

    @cached_property
    def _hot_cells(self) -> Array:
        cells = self.report.heatmap.cells
        largest = cells.max(where=np.isfinite(cells), initial=0)
        return np.asarray(cells > (1 if self.rules else largest / _GROSS_RATIO))

    def _in_hot_cells(self) -> Array:
        height, width = self.report.heatmap.cell_shape
        tops, lefts = np.nonzero(self._hot_cells)
        area = len(tops) * height * width
        random = np.random.default_rng(1)
        places = np.arange(area) if area <= _FROM_HOT_CELLS else random.integers(area, size=_FROM_HOT_CELLS)
        cell, inside = np.divmod(places, height * width)
        rows, columns = tops[cell] * height + inside // width, lefts[cell] * width + inside % width
        row_count, column_count = folded_shape(self.shape)
        return np.asarray((rows * column_count + columns)[(rows < row_count) & (columns < column_count)])


def ulp_at(values: Array, dtype: DType) -> Array:
    """The distance between the dtype's values, at each of these."""
    if is_integer(dtype):
        return np.ones(values.shape)
    return spacing(np.where(np.isfinite(values), np.abs(values), 0.0), format_of(dtype))


def finite_median(values: Array) -> float:
    """The upper median of the finite values, or 0 if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.partition(finite, finite.size // 2)[finite.size // 2]) if finite.size else 0.0


def random_subset(items: Array, most: int) -> Array:
    """Up to `most` of the items, in order. They are drawn at random, as a stride could hide a period."""
    if len(items) <= most:
        return items
    return items[np.sort(np.random.default_rng(0).choice(len(items), most, replace=False))]


def sorted_unique(numbers: Array) -> Array:
    """As np.unique, but several times faster, since that hashes."""
    ordered = np.sort(numbers, axis=None)
    return np.asarray(ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])[: ordered.size]])


def _take(tensor: Array, index: Index | Array) -> Array:
    return np.asarray((tensor if tensor.ndim else tensor[None])[index].astype(dtype_of(tensor), copy=False))

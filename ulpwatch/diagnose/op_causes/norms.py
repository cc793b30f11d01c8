"""Hypotheses for softmax and the norms, which scale each row by a statistic of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.failure import ulp_at
from ulpwatch.diagnose.hypothesis import FITTED_COST, Hypothesis
from ulpwatch.diagnose.op_causes.intermediates import Intermediate
from ulpwatch.diagnose.op_causes.overruns import likeliest_overrun, overrun_hypothesis, values_beyond
from ulpwatch.diagnose.op_causes.sums import likeliest_terms, narrow_sums
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.diagnose.wording import format_number
from ulpwatch.ops.normalisation import LayerNorm, RmsNorm, SoftMax, Softmax, below_maximum, softmax
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, dtype_of, widen


@dataclass(frozen=True)
class SoftmaxFamily:
    op_slice: OpSlice

    @cached_property
    def scores(self) -> Array:
        op, x = self.op_slice.op, self.op_slice.wide
        return np.asarray(op.scale * x["x"] + x.get("mask", 0.0)) if isinstance(op, SoftMax) else x["x"]

    @cached_property
    def terms(self) -> Array:
        return np.asarray(np.exp(below_maximum(self.scores, 1)))

    def finish(self, sums: Array) -> Array:
        return self.op_slice.at_elements(self.terms / sums[:, None])

    def hypotheses(self) -> Iterator[Hypothesis]:
        x, totals = self.scores, self.terms.sum(1)
        deficit = 1 - 1 / _fit_row_factors(self.op_slice, self.terms) / totals
        for lost in likeliest_terms(self.terms / totals[:, None], deficit):
            sums = totals - self.terms[:, lost.terms].sum(1)
            clause = f"the output matches a denominator without {lost.words}"
            yield Hypothesis("missing_term", clause, self.finish(sums), lost.cost)
        if isinstance(self.op_slice.op, Softmax) and (beyond := values_beyond(self.op_slice)):
            extra = np.exp(beyond["x"] - x.max(1, keepdims=True))
            for count, sums in likeliest_overrun(extra, 1 / totals, -deficit):
                yield from overrun_hypothesis(
                    self.op_slice, "a denominator", count, x.shape[1], self.finish(totals + sums)
                )
        for padding in sorted({-x.shape[1] % size for size in (4, 8, 16, 32, 64, 128, 256, 1024)} - {0}):
            clause = (
                f"the output matches rows padded from {x.shape[1]:,} with {padding} zeros that are not masked"
            )
            yield Hypothesis("formula", clause, self.finish(totals + padding * np.exp(-x.max(1))), 3)
        for eps in (1e-6, 1e-5, 1e-4, 1e-3):
            clause = f"the output matches a denominator with {format_number(eps)} added"
            yield Hypothesis("formula", clause, self.finish(totals + eps), 6)
        in_base_2 = self.op_slice.at_elements(softmax(x * math.log(2), 1))
        yield Hypothesis("formula", "the output matches base 2 in place of e", in_base_2)

    def intermediates(self) -> Iterator[Intermediate]:
        at_elements, terms, totals = self.op_slice.at_elements, self.terms, self.terms.sum(1, keepdims=True)
        yield Intermediate("the row's denominator", totals, lambda x: at_elements(terms / x))
        yield Intermediate(
            "the row's scale, the denominator's reciprocal,", 1 / totals, lambda x: at_elements(terms * x)
        )
        yield Intermediate("each exponential", terms, lambda x: at_elements(x / totals))

    def accumulated(self, name: str) -> Iterator[Array]:
        return (self.finish(sums) for sums in narrow_sums(self.terms, name))


@dataclass(frozen=True)
class NormFamily:
    op_slice: OpSlice
    op: RmsNorm | LayerNorm

    @cached_property
    def centred(self) -> Array:
        x = self.op_slice.wide["x"]
        return x - x.mean(1, keepdims=True) if isinstance(self.op, LayerNorm) else x

    @cached_property
    def variance(self) -> Array:
        return np.asarray((self.centred**2).mean(1))

    @cached_property
    def implied_variance(self) -> Array:
        """The variance plus eps that each row of the output was scaled by."""
        x = self.op_slice.wide
        return np.asarray(
            _fit_row_factors(self.op_slice, self.centred * x.get("weight", 1.0), x.get("bias", 0.0)) ** -2
        )

    def finish(self, squared: Array, centred: Array | None = None) -> Array:
        """The output, were each row divided by the root of `squared`."""
        x, centred = self.op_slice.wide, self.centred if centred is None else centred
        return self.op_slice.at_elements(
            centred / np.sqrt(squared)[:, None] * x.get("weight", 1.0) + x.get("bias", 0.0)
        )

    def hypotheses(self) -> Iterator[Hypothesis]:
        yield from self._other_eps()
        yield from self._other_variance()
        yield from self._lost_terms()
        yield from self._extra_terms()
        if "weight" in self.op_slice.wide:
            prediction = self.op_slice.predict(weight=1 + self.op_slice.wide["weight"])
            yield Hypothesis("formula", "the output matches 1 + weight in place of weight", prediction, 2)

    def intermediates(self) -> Iterator[Intermediate]:
        x, eps, length = self.op_slice.wide["x"], self.op.eps, self.centred.shape[1]
        root = np.sqrt(self.variance + eps)

        def about(means: Array) -> Array:
            centred = x - means[:, None]
            return self.finish((centred**2).mean(1) + eps, centred)

        yield Intermediate(
            "the row's sum of squares", self.variance * length, lambda y: self.finish(y / length + eps)
        )
        yield Intermediate("a square", self.centred**2, lambda y: self.finish(y.mean(1) + eps))
        yield Intermediate("the row's mean square", self.variance, lambda y: self.finish(y + eps))
        yield Intermediate("the row's divisor", root, lambda y: self.finish(y**2))
        yield Intermediate("the row's scale", 1 / root, lambda y: self.finish(y**-2))
        if self.op_slice.wide.keys() != {"x"}:
            normalised = self.centred / root[:, None]
            yield Intermediate("each normalised value", normalised, lambda y: self.finish(np.ones(len(y)), y))
        if isinstance(self.op, LayerNorm):
            yield Intermediate("the row's mean", x.mean(1), about)
            yield Intermediate("the row's sum", x.sum(1), lambda y: about(y / length))

    def accumulated(self, name: str) -> Iterator[Array]:
        x, length = self.op_slice.wide["x"], self.centred.shape[1]
        for sums in narrow_sums(self.centred**2, name):
            yield self.finish(sums / length + self.op.eps)
        if isinstance(self.op, LayerNorm):
            centred = x - next(narrow_sums(x, name))[:, None] / length
            yield self.finish(next(narrow_sums(centred**2, name)) / length + self.op.eps, centred)

    def _other_eps(self) -> Iterator[Hypothesis]:
        weights = (
            np.nan_to_num(
                self.implied_variance.min(where=self.implied_variance > 0, initial=np.inf)
                / self.implied_variance
            )
            ** 2
        )
        fitted = float(np.nansum(weights * (self.implied_variance - self.variance)) / weights.sum())
        choices = {0.0: 0.0}
        if 0 < fitted < math.inf:
            choices |= {float(f"{fitted:.3g}"): FITTED_COST + 4, float(f"{fitted:.1g}"): FITTED_COST + 1}
            choices |= {float(f"1e{round(math.log10(fitted))}"): 2.0}
        for eps, cost in choices.items():
            if eps != self.op.eps:
                yield Hypothesis(
                    "formula",
                    f"the output matches eps = {format_number(eps)}",
                    self.finish(self.variance + eps),
                    cost,
                )
        clause = f"the output matches eps = {format_number(self.op.eps)} added after the square root"
        yield Hypothesis("formula", clause, self.finish((np.sqrt(self.variance) + self.op.eps) ** 2), 1)

    def _other_variance(self) -> Iterator[Hypothesis]:
        x, eps, length = self.op_slice.wide["x"], self.op.eps, self.centred.shape[1]
        if length > 1:
            clause = f"the output matches a variance over n - 1 = {length - 1:,}, not n = {length:,}"
            yield Hypothesis("formula", clause, self.finish(self.variance * length / (length - 1) + eps))
        squares, centred = (x * x).mean(1), x - x.mean(1, keepdims=True)
        if isinstance(self.op, RmsNorm):
            clause = "the output matches rows with their mean subtracted, as in layer_norm"
            yield Hypothesis("formula", clause, self.finish(x.var(1) + eps, centred))
            return
        clause = "the output matches rows that keep their mean, as in rms_norm"
        yield Hypothesis("formula", clause, self.finish(squares + eps, x))
        clause = "the output matches a variance taken about 0, not about the mean"
        yield Hypothesis("formula", clause, self.finish(squares + eps))
        yield from self._one_pass(squares)

    def _one_pass(self, squares: Array) -> Iterator[Hypothesis]:
        """The variance computed as E[x^2] - E[x]^2, which cancels if the mean is large.

        The errors of the two means depend on the order of the sums, so they are fitted to each row, within
        what rounding could cause.
        """
        x, length, right = self.op_slice.wide, self.centred.shape[1], self.variance + self.op.eps
        ratio = float(np.max(squares / right, where=np.isfinite(squares / right), initial=0))
        if ratio <= 16 or length < 8:
            return
        shift, scale = _fit_shift_and_scale(self.op_slice, self.centred)
        actual, implied_variance = self.op_slice.elements.actual, scale**-2
        formats = {
            "float64" if self.op_slice.raw_actual.dtype == np.float64 else "float32": 8
            + 4 * math.sqrt(length)
        }
        if (own := dtype_of(self.op_slice.inputs["x"]).name) in ("float16", "bfloat16"):
            # The two means may be stored as x is, and so may the square of one.
            formats[own] = 5
        for name, roundings in formats.items():
            step = FORMATS[DTYPES[name]].unit_roundoff * squares
            # An error far below one rounding of E[x^2] has another cause.
            if np.all(np.abs(implied_variance - right) < step / 64 * min(len(right), 8)):
                continue
            reach, moved = roundings * step, roundings * step / np.sqrt(squares)
            centred = self.centred + np.clip(np.nan_to_num(shift / scale), -moved, moved)[:, None]
            prediction = self.finish(
                np.clip(np.where(scale > 0, implied_variance, right), right - reach, right + reach), centred
            )
            # A variance that may come out negative gives NaN.
            lost = (reach >= self.variance) & ~np.isfinite(widen(self.op_slice.raw_actual)).any(1)
            lost = self.op_slice.at_elements(np.broadcast_to(lost[:, None], x["x"].shape))
            clause = (
                f"the errors are those of a variance in one pass in {name}, E[x^2] - E[x]^2, "
                f"which cancels: the mean is up to {format_number(math.sqrt(ratio - 1))} standard deviations"
            )
            # A few rows, or rows whose variance cancelled to nothing, also fit some factor or run of terms.
            doubtful = len(right) < 16 or np.any(np.abs(implied_variance / self.op.eps - 1) < 0.02)
            prediction = np.where(lost, actual, prediction)
            yield Hypothesis(
                "formula", clause, prediction, 3 * FITTED_COST, FITTED_COST if doubtful else math.inf
            )

    def _extra_terms(self) -> Iterator[Hypothesis]:
        if isinstance(self.op, RmsNorm) and (beyond := values_beyond(self.op_slice)):
            length, right = self.centred.shape[1], self.variance + self.op.eps
            for count, sums in likeliest_overrun(
                beyond["x"] ** 2 / length, 1 / right, self.implied_variance / right - 1
            ):
                yield from overrun_hypothesis(
                    self.op_slice, "a sum of squares", count, length, self.finish(right + sums)
                )

    def _lost_terms(self) -> Iterator[Hypothesis]:
        x, eps, length = self.op_slice.wide["x"], self.op.eps, self.centred.shape[1]
        terms, right = self.centred**2 / length, self.variance + eps
        for lost in likeliest_terms(terms / right[:, None], 1 - self.implied_variance / right):
            clause = f"the output matches a sum of squares without {lost.words}"
            yield Hypothesis(
                "missing_term", clause, self.finish(right - terms[:, lost.terms].sum(1)), lost.cost
            )
        if not isinstance(self.op, LayerNorm):
            return
        # The mean of a normalised row is the part of the true mean that was not subtracted.
        normalised = (
            widen(self.op_slice.raw_actual) - self.op_slice.wide.get("bias", 0.0)
        ) / self.op_slice.wide.get("weight", 1.0)
        for lost in likeliest_terms(
            x / length / np.sqrt(right)[:, None],
            np.median(normalised - self.centred / np.sqrt(self.implied_variance)[:, None], 1),
        ):
            centred = self.centred + x[:, lost.terms].sum(1, keepdims=True) / length
            squares = centred**2 / length
            for sums, words in (
                (squares.sum(1), "a mean"),
                (squares.sum(1) - squares[:, lost.terms].sum(1), "a mean and a variance"),
            ):
                clause = f"the output matches {words} without {lost.words}"
                yield Hypothesis("missing_term", clause, self.finish(sums + eps, centred), lost.cost)


def _fit_row_factors(op_slice: OpSlice, shape: Array, bias: Array | float = 0.0) -> Array:
    """For each row, the multiple of `shape` that comes nearest to the output less `bias`."""
    actual = widen(op_slice.raw_actual)
    size = np.abs(actual)
    steps = ulp_at(np.maximum(size, size.mean(1, keepdims=True)), op_slice.raw_actual.dtype)
    weighted = shape * (steps.min(1, keepdims=True) / steps) ** 2
    return np.asarray((weighted * (actual - bias)).sum(1) / (weighted * shape).sum(1))


def _fit_shift_and_scale(op_slice: OpSlice, centred: Array) -> tuple[Array, Array]:
    """For each row of a norm, the shift and the scale that take `centred` nearest to the output."""
    weight = np.broadcast_to(op_slice.wide.get("weight", 1.0), centred.shape)
    actual, basis = (
        widen(op_slice.raw_actual) - op_slice.wide.get("bias", 0.0),
        np.stack([weight, weight * centred], 1),
    )
    # Small outputs are the finest rounded, and so say most about the shift.
    size = np.abs(widen(op_slice.raw_actual))
    steps = ulp_at(np.maximum(size, size.mean(1, keepdims=True) / 64), op_slice.raw_actual.dtype)
    weighted = basis * (steps.min(1, keepdims=True) / steps)[:, None] ** 2
    (a, b), (_, d) = (weighted @ basis.mT).transpose(1, 2, 0)
    first, second = (weighted @ actual[..., None])[..., 0].T
    return (d * first - b * second) / (a * d - b * b), (a * second - b * first) / (a * d - b * b)

"""Hypotheses for softmax and the norms, which scale each row by a statistic of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.failure import step_at
from ulpwatch.diagnose.hypothesis import FITTED, Hypothesis
from ulpwatch.diagnose.op_causes.intermediates import Stage
from ulpwatch.diagnose.op_causes.overruns import likeliest_overrun, overrun, values_beyond
from ulpwatch.diagnose.op_causes.sums import likeliest_lost, narrow_sums
from ulpwatch.diagnose.op_slice import Crop
from ulpwatch.diagnose.wording import number
from ulpwatch.ops.normalisation import LayerNorm, RmsNorm, SoftMax, Softmax, below_maximum, softmax
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, dtype_of, widen


def _multiples(crop: Crop, shape: Array, bias: Array | float = 0.0) -> Array:
    """For each row, the multiple of `shape` that comes nearest to the output less `bias`."""
    actual = widen(crop.stored)
    size = np.abs(actual)
    steps = step_at(np.maximum(size, size.mean(1, keepdims=True)), crop.stored.dtype)
    weighted = shape * (steps.min(1, keepdims=True) / steps) ** 2
    return np.asarray((weighted * (actual - bias)).sum(1) / (weighted * shape).sum(1))


def _lines(crop: Crop, centred: Array) -> tuple[Array, Array]:
    """For each row of a norm, the shift and the scale that take `centred` nearest to the output."""
    weight = np.broadcast_to(crop.wide.get("weight", 1.0), centred.shape)
    actual, basis = widen(crop.stored) - crop.wide.get("bias", 0.0), np.stack([weight, weight * centred], 1)
    # Small outputs are the finest rounded, and so say most about the shift.
    size = np.abs(widen(crop.stored))
    steps = step_at(np.maximum(size, size.mean(1, keepdims=True) / 64), crop.stored.dtype)
    weighted = basis * (steps.min(1, keepdims=True) / steps)[:, None] ** 2
    (a, b), (_, d) = (weighted @ basis.mT).transpose(1, 2, 0)
    first, second = (weighted @ actual[..., None])[..., 0].T
    return (d * first - b * second) / (a * d - b * b), (a * second - b * first) / (a * d - b * b)


@dataclass(frozen=True)
class SoftmaxRows:
    crop: Crop

    @cached_property
    def scores(self) -> Array:
        op, x = self.crop.op, self.crop.wide
        return np.asarray(op.scale * x["x"] + x.get("mask", 0.0)) if isinstance(op, SoftMax) else x["x"]

    @cached_property
    def terms(self) -> Array:
        return np.asarray(np.exp(below_maximum(self.scores, 1)))

    def finish(self, sums: Array) -> Array:
        return self.crop.flat(self.terms / sums[:, None])

    def hypotheses(self) -> Iterator[Hypothesis]:
        x, totals = self.scores, self.terms.sum(1)
        deficit = 1 - 1 / _multiples(self.crop, self.terms) / totals
        for lost in likeliest_lost(self.terms / totals[:, None], deficit):
            sums = totals - self.terms[:, lost.terms].sum(1)
            clause = f"the output matches a denominator without {lost.words}"
            yield Hypothesis("missing_term", clause, self.finish(sums), lost.cost)
        if isinstance(self.crop.op, Softmax) and (beyond := values_beyond(self.crop)):
            extra = np.exp(beyond["x"] - x.max(1, keepdims=True))
            for count, sums in likeliest_overrun(extra, 1 / totals, -deficit):
                yield from overrun(self.crop, "a denominator", count, x.shape[1], self.finish(totals + sums))
        for padding in sorted({-x.shape[1] % size for size in (4, 8, 16, 32, 64, 128, 256, 1024)} - {0}):
            clause = (
                f"the output matches rows padded from {x.shape[1]:,} with {padding} zeros that are not masked"
            )
            yield Hypothesis("formula", clause, self.finish(totals + padding * np.exp(-x.max(1))), 3)
        for eps in (1e-6, 1e-5, 1e-4, 1e-3):
            clause = f"the output matches a denominator with {number(eps)} added"
            yield Hypothesis("formula", clause, self.finish(totals + eps), 6)
        in_base_2 = self.crop.flat(softmax(x * math.log(2), 1))
        yield Hypothesis("formula", "the output matches base 2 in place of e", in_base_2)

    def stages(self) -> Iterator[Stage]:
        flat, terms, totals = self.crop.flat, self.terms, self.terms.sum(1, keepdims=True)
        yield Stage("the row's denominator", totals, lambda x: flat(terms / x))
        yield Stage("the row's scale, the denominator's reciprocal,", 1 / totals, lambda x: flat(terms * x))
        yield Stage("each exponential", terms, lambda x: flat(x / totals))

    def accumulated(self, name: str) -> Iterator[Array]:
        return (self.finish(sums) for sums in narrow_sums(self.terms, name))


@dataclass(frozen=True)
class NormRows:
    crop: Crop
    op: RmsNorm | LayerNorm

    @cached_property
    def centred(self) -> Array:
        x = self.crop.wide["x"]
        return x - x.mean(1, keepdims=True) if isinstance(self.op, LayerNorm) else x

    @cached_property
    def variance(self) -> Array:
        return np.asarray((self.centred**2).mean(1))

    @cached_property
    def implied(self) -> Array:
        """The variance plus eps that each row of the output was scaled by."""
        x = self.crop.wide
        return np.asarray(
            _multiples(self.crop, self.centred * x.get("weight", 1.0), x.get("bias", 0.0)) ** -2
        )

    def finish(self, squared: Array, centred: Array | None = None) -> Array:
        """The output, were each row divided by the root of `squared`."""
        x, centred = self.crop.wide, self.centred if centred is None else centred
        return self.crop.flat(centred / np.sqrt(squared)[:, None] * x.get("weight", 1.0) + x.get("bias", 0.0))

    def hypotheses(self) -> Iterator[Hypothesis]:
        yield from self._other_eps()
        yield from self._other_variance()
        yield from self._lost_terms()
        yield from self._extra_terms()
        if "weight" in self.crop.wide:
            prediction = self.crop.predict(weight=1 + self.crop.wide["weight"])
            yield Hypothesis("formula", "the output matches 1 + weight in place of weight", prediction, 2)

    def stages(self) -> Iterator[Stage]:
        x, eps, length = self.crop.wide["x"], self.op.eps, self.centred.shape[1]
        root = np.sqrt(self.variance + eps)

        def about(means: Array) -> Array:
            centred = x - means[:, None]
            return self.finish((centred**2).mean(1) + eps, centred)

        yield Stage(
            "the row's sum of squares", self.variance * length, lambda y: self.finish(y / length + eps)
        )
        yield Stage("a square", self.centred**2, lambda y: self.finish(y.mean(1) + eps))
        yield Stage("the row's mean square", self.variance, lambda y: self.finish(y + eps))
        yield Stage("the row's divisor", root, lambda y: self.finish(y**2))
        yield Stage("the row's scale", 1 / root, lambda y: self.finish(y**-2))
        if self.crop.wide.keys() != {"x"}:
            normalised = self.centred / root[:, None]
            yield Stage("each normalised value", normalised, lambda y: self.finish(np.ones(len(y)), y))
        if isinstance(self.op, LayerNorm):
            yield Stage("the row's mean", x.mean(1), about)
            yield Stage("the row's sum", x.sum(1), lambda y: about(y / length))

    def accumulated(self, name: str) -> Iterator[Array]:
        x, length = self.crop.wide["x"], self.centred.shape[1]
        for sums in narrow_sums(self.centred**2, name):
            yield self.finish(sums / length + self.op.eps)
        if isinstance(self.op, LayerNorm):
            centred = x - next(narrow_sums(x, name))[:, None] / length
            yield self.finish(next(narrow_sums(centred**2, name)) / length + self.op.eps, centred)

    def _other_eps(self) -> Iterator[Hypothesis]:
        weights = np.nan_to_num(self.implied.min(where=self.implied > 0, initial=np.inf) / self.implied) ** 2
        fitted = float(np.nansum(weights * (self.implied - self.variance)) / weights.sum())
        choices = {0.0: 0.0}
        if 0 < fitted < math.inf:
            choices |= {float(f"{fitted:.3g}"): FITTED + 4, float(f"{fitted:.1g}"): FITTED + 1}
            choices |= {float(f"1e{round(math.log10(fitted))}"): 2.0}
        for eps, cost in choices.items():
            if eps != self.op.eps:
                yield Hypothesis(
                    "formula",
                    f"the output matches eps = {number(eps)}",
                    self.finish(self.variance + eps),
                    cost,
                )
        clause = f"the output matches eps = {number(self.op.eps)} added after the square root"
        yield Hypothesis("formula", clause, self.finish((np.sqrt(self.variance) + self.op.eps) ** 2), 1)

    def _other_variance(self) -> Iterator[Hypothesis]:
        x, eps, length = self.crop.wide["x"], self.op.eps, self.centred.shape[1]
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
        """The errors are those of E[x] and E[x^2]. They depend on the sums' order, so they are fitted."""
        x, length, right = self.crop.wide, self.centred.shape[1], self.variance + self.op.eps
        ratio = float(np.max(squares / right, where=np.isfinite(squares / right), initial=0))
        if ratio <= 16 or length < 8:
            return
        shift, scale = _lines(self.crop, self.centred)
        actual, implied = self.crop.points.actual, scale**-2
        formats = {
            "float64" if self.crop.stored.dtype == np.float64 else "float32": 8 + 4 * math.sqrt(length)
        }
        if (own := dtype_of(self.crop.inputs["x"]).name) in ("float16", "bfloat16"):
            # The two means may be stored as x is, and so may the square of one.
            formats[own] = 5
        for name, roundings in formats.items():
            step = FORMATS[DTYPES[name]].unit_roundoff * squares
            # An error far below one rounding of E[x^2] has another cause.
            if np.all(np.abs(implied - right) < step / 64 * min(len(right), 8)):
                continue
            reach, moved = roundings * step, roundings * step / np.sqrt(squares)
            centred = self.centred + np.clip(np.nan_to_num(shift / scale), -moved, moved)[:, None]
            prediction = self.finish(
                np.clip(np.where(scale > 0, implied, right), right - reach, right + reach), centred
            )
            # A variance that may come out negative gives NaN.
            lost = (reach >= self.variance) & ~np.isfinite(widen(self.crop.stored)).any(1)
            lost = self.crop.flat(np.broadcast_to(lost[:, None], x["x"].shape))
            clause = (
                f"the errors are those of a variance in one pass in {name}, E[x^2] - E[x]^2, "
                f"which cancels: the mean is up to {number(math.sqrt(ratio - 1))} standard deviations"
            )
            # A few rows, or rows whose variance cancelled to nothing, also fit some factor or run of terms.
            doubtful = len(right) < 16 or np.any(np.abs(implied / self.op.eps - 1) < 0.02)
            prediction = np.where(lost, actual, prediction)
            yield Hypothesis("formula", clause, prediction, 3 * FITTED, FITTED if doubtful else math.inf)

    def _extra_terms(self) -> Iterator[Hypothesis]:
        if isinstance(self.op, RmsNorm) and (beyond := values_beyond(self.crop)):
            length, right = self.centred.shape[1], self.variance + self.op.eps
            for count, sums in likeliest_overrun(
                beyond["x"] ** 2 / length, 1 / right, self.implied / right - 1
            ):
                yield from overrun(self.crop, "a sum of squares", count, length, self.finish(right + sums))

    def _lost_terms(self) -> Iterator[Hypothesis]:
        x, eps, length = self.crop.wide["x"], self.op.eps, self.centred.shape[1]
        terms, right = self.centred**2 / length, self.variance + eps
        for lost in likeliest_lost(terms / right[:, None], 1 - self.implied / right):
            clause = f"the output matches a sum of squares without {lost.words}"
            yield Hypothesis(
                "missing_term", clause, self.finish(right - terms[:, lost.terms].sum(1)), lost.cost
            )
        if not isinstance(self.op, LayerNorm):
            return
        # The mean of a normalised row is the part of the true mean that was not subtracted.
        normalised = (widen(self.crop.stored) - self.crop.wide.get("bias", 0.0)) / self.crop.wide.get(
            "weight", 1.0
        )
        for lost in likeliest_lost(
            x / length / np.sqrt(right)[:, None],
            np.median(normalised - self.centred / np.sqrt(self.implied)[:, None], 1),
        ):
            centred = self.centred + x[:, lost.terms].sum(1, keepdims=True) / length
            squares = centred**2 / length
            for sums, words in (
                (squares.sum(1), "a mean"),
                (squares.sum(1) - squares[:, lost.terms].sum(1), "a mean and a variance"),
            ):
                clause = f"the output matches {words} without {lost.words}"
                yield Hypothesis("missing_term", clause, self.finish(sums + eps, centred), lost.cost)

"""Hypotheses for softmax and the norms, which scale each row by a statistic of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.crop import Crop
from ulpwatch.diagnose.hypothesis import FITTED, Hypothesis
from ulpwatch.diagnose.points import step_at
from ulpwatch.diagnose.sums import likeliest_lost, narrow_sums
from ulpwatch.diagnose.wording import number
from ulpwatch.ops.normalisation import LayerNorm, RmsNorm, below_maximum
from ulpwatch.tensors.dtypes import Array, widen


def _multiples(crop: Crop, shape: Array, bias: Array | float = 0.0) -> Array:
    """For each row, the multiple of `shape` that comes nearest to the output less `bias`."""
    actual = widen(crop.stored)
    size = np.abs(actual)
    steps = step_at(np.maximum(size, size.mean(1, keepdims=True)), crop.stored.dtype)
    weighted = shape * (steps.min(1, keepdims=True) / steps) ** 2
    return np.asarray((weighted * (actual - bias)).sum(1) / (weighted * shape).sum(1))


@dataclass(frozen=True)
class SoftmaxRows:
    crop: Crop

    @cached_property
    def terms(self) -> Array:
        return np.asarray(np.exp(below_maximum(self.crop.wide["x"], 1)))

    def finish(self, sums: Array) -> Array:
        return self.crop.flat(self.terms / sums[:, None])

    def hypotheses(self) -> Iterator[Hypothesis]:
        x, totals = self.crop.wide["x"], self.terms.sum(1)
        deficit = 1 - 1 / _multiples(self.crop, self.terms) / totals
        for lost in likeliest_lost(self.terms / totals[:, None], deficit):
            sums = totals - self.terms[:, lost.terms].sum(1)
            clause = f"the output matches a denominator without {lost.words}"
            yield Hypothesis("missing_term", clause, self.finish(sums), lost.cost)
        for padding in sorted({-x.shape[1] % size for size in (4, 8, 16, 32, 64, 128, 256, 1024)} - {0}):
            clause = (
                f"the output matches rows padded from {x.shape[1]:,} with {padding} zeros that are not masked"
            )
            yield Hypothesis("formula", clause, self.finish(totals + padding * np.exp(-x.max(1))), 3)
        for eps in (1e-6, 1e-5, 1e-4, 1e-3):
            clause = f"the output matches a denominator with {number(eps)} added"
            yield Hypothesis("formula", clause, self.finish(totals + eps), 6)
        yield Hypothesis(
            "formula", "the output matches base 2 in place of e", self.crop.predict(x=x * math.log(2))
        )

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
        """The error is the rounding of E[x^2]. It depends on the order of the sums, so it is fitted."""
        ratio, length = float(np.max(squares / self.variance)), self.centred.shape[1]
        if not ratio > 16:
            return
        u = 2.0**-53 if self.crop.stored.dtype == np.float64 else 2.0**-24
        reach, right = (8 + 4 * math.sqrt(length)) * u * squares, self.variance + self.op.eps
        prediction = self.finish(np.clip(self.implied, right - reach, right + reach))
        # A variance that may come out negative gives NaN.
        lost = self.crop.flat(np.broadcast_to((reach >= self.variance)[:, None], self.centred.shape))
        actual = self.crop.points.actual
        clause = (
            "the errors are those of a variance in one pass, E[x^2] - E[x]^2, "
            f"which cancels: the mean is up to {number(math.sqrt(ratio - 1))} standard deviations"
        )
        yield Hypothesis(
            "formula", clause, np.where(lost & ~np.isfinite(actual), actual, prediction), 3 * FITTED
        )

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

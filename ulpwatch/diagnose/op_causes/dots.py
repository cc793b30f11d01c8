"""Hypotheses for dot products and sums."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.failure import step_at
from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_causes.intermediates import Stage
from ulpwatch.diagnose.op_causes.overruns import likeliest_overrun, overrun, values_beyond
from ulpwatch.diagnose.op_causes.sums import likeliest_lost, narrow_sums
from ulpwatch.diagnose.op_slice import Crop
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul
from ulpwatch.ops.reductions import Mean, Sum, SumRows
from ulpwatch.tensors.dtypes import Array, dtype_of
from ulpwatch.tensors.rounding import flush_to_zero


@dataclass(frozen=True)
class Dots:
    """A crop in which each element comes from one row of `terms`."""

    crop: Crop

    @classmethod
    def of(cls, crop: Crop) -> "Dots | None":
        if isinstance(crop.op, Matmul | Gemm):
            rows, columns = crop.inputs["a"].shape[:-1], crop.inputs["b"].shape[-1:]
            each_alone = (*rows, *columns) == (crop.numbers.size, 1, 1)
            return cls(crop) if each_alone and type(crop.op) in (Matmul, Gemm) else None
        return cls(crop) if isinstance(crop.op, Sum | SumRows | Mean) else None

    @cached_property
    def terms(self) -> Array:
        x = self.crop.wide
        return x["x"] if "x" in x else np.asarray(x["a"][:, 0, :] * x["b"][:, :, 0])

    @cached_property
    def totals(self) -> Array:
        return np.asarray(self.terms.sum(1))

    @cached_property
    def gain(self) -> Array:
        """How much each output moves with its sum."""
        change = np.abs(self.terms).sum(1) * 2.0**-20 + np.finfo(np.float64).tiny
        return np.asarray((self.finish(self.totals + change) - self.finish(self.totals)) / change)

    def finish(self, sums: Array) -> Array:
        """The output, were these the sums."""
        if isinstance(self.crop.op, Gemm):
            return self.crop.predict(a=sums[:, None, None], b=np.ones((len(sums), 1, 1)))
        return self.crop.flat(sums / self.terms.shape[1] if isinstance(self.crop.op, Mean) else sums)

    def hypotheses(self) -> Iterator[Hypothesis]:
        points = self.crop.points
        weights = self.gain / points.unit
        deficit = (points.reference - points.actual) / points.unit
        for lost in likeliest_lost(self.terms * weights[:, None], deficit):
            prediction = self.finish(self.totals - self.terms[:, lost.terms].sum(1))
            yield Hypothesis(
                "missing_term", f"the output matches a sum without {lost.words}", prediction, lost.cost
            )
        yield from self._extra_terms(weights, -deficit)
        yield from self._misrounded()
        kept = flush_to_zero(self.terms, np.dtype(np.float32))
        if np.any(kept != self.terms):
            clause = "the output matches a sum in which terms below 1.18e-38 are flushed to zero"
            yield Hypothesis("flush_to_zero", clause, self.finish(kept.sum(1)))

    def stages(self) -> Iterator[Stage]:
        length = self.terms.shape[1]
        yield Stage("the sum", self.totals, self.finish, np.abs(self.terms.cumsum(1)).max(1))
        if "x" not in self.crop.inputs:
            yield Stage("each product", self.terms, lambda terms: self.finish(terms.sum(1)))
        if isinstance(self.crop.op, Mean):
            yield Stage(
                f"the factor 1 / {length:,}", np.array(1 / length), lambda x: self.crop.flat(self.totals * x)
            )

    def _extra_terms(self, weights: Array, surplus: Array) -> Iterator[Hypothesis]:
        for repeated in likeliest_lost(self.terms * weights[:, None], surplus):
            prediction = self.finish(self.totals + self.terms[:, repeated.terms].sum(1))
            clause = f"the output matches a sum that counts {repeated.words} twice"
            yield Hypothesis("extra_term", clause, prediction, repeated.cost + 1)
        if beyond := values_beyond(self.crop):
            extra = math.prod(beyond.values(), start=np.ones(1))
            for count, sums in likeliest_overrun(extra, weights, surplus):
                yield from overrun(
                    self.crop, "a sum", count, self.terms.shape[1], self.finish(self.totals + sums)
                )

    def _misrounded(self) -> Iterator[Hypothesis]:
        """Each addition that rounds one way moves the sum by half a step of it, on average."""
        partial = self.terms.cumsum(1)
        halves = step_at(partial, np.dtype(np.float32)) / 2
        if "x" in self.crop.inputs:
            # Unlike a product, a stored term has no bits below its own step to lose.
            halves = np.maximum(halves - step_at(self.terms, dtype_of(self.crop.inputs["x"])) / 2, 0)
        losses = {"toward zero": -np.sign(partial) * halves, "down": -halves, "up": halves}
        for way, loss in losses.items() if partial.shape[1] >= 16 else ():
            clause = f"the errors are those of {partial.shape[1]:,} additions in float32 that round {way}"
            yield Hypothesis(
                "rounding", clause, self.finish(self.totals + loss.sum(1)), 2 + (way != "toward zero")
            )

    def accumulated(self, name: str) -> Iterator[Array]:
        return (self.finish(sums) for sums in narrow_sums(self.terms, name))

    def roundings(self) -> tuple[Array, Array]:
        """The least and the most that rounding to a unit roundoff of 1 adds, whatever the order of the sum.

        Every order rounds values at least as large as the terms; term by term rounds the largest ones.
        """
        least = np.sqrt((self.terms**2).sum(1))
        most = np.sqrt((self.terms.cumsum(1) ** 2).sum(1)) + least
        return np.abs(self.gain) * least, np.abs(self.gain) * most

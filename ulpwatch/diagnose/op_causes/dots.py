"""Hypotheses for dot products and sums."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.failure import ulp_at
from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_causes.intermediates import Intermediate
from ulpwatch.diagnose.op_causes.overruns import likeliest_overrun, overrun_hypothesis, values_beyond
from ulpwatch.diagnose.op_causes.sums import likeliest_terms, narrow_sums
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul
from ulpwatch.ops.reductions import Mean, Sum, SumRows
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.tensors.dtypes import Array, dtype_of
from ulpwatch.tensors.rounding import flush_to_zero


@dataclass(frozen=True)
class DotFamily:
    """Ops in which each element of the slice is computed from the sum of one row of `terms`."""

    op_slice: OpSlice

    @classmethod
    def of(cls, op_slice: OpSlice) -> "DotFamily | None":
        if isinstance(op_slice.op, Matmul | Gemm | ScaledMatmul):
            rows, columns = op_slice.inputs["a"].shape[:-1], op_slice.inputs["b"].shape[-1:]
            each_alone = (*rows, *columns) == (op_slice.numbers.size, 1, 1)
            return cls(op_slice) if each_alone and type(op_slice.op) in (Matmul, Gemm, ScaledMatmul) else None
        return cls(op_slice) if isinstance(op_slice.op, Sum | SumRows | Mean) else None

    @cached_property
    def terms(self) -> Array:
        x = self.op_slice.wide
        return x["x"] if "x" in x else np.asarray(self._factors.prod(0))

    @cached_property
    def _factors(self) -> Array:
        """The row of a and the column of b for each element, stacked."""
        op, x = self.op_slice.op, self.op_slice.wide
        if isinstance(op, ScaledMatmul):
            x = {name: op.operand(name, x).dequantised() for name in op.inputs}
        return np.stack([x["a"][:, 0, :], x["b"][:, :, 0]])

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
        if isinstance(self.op_slice.op, Gemm):
            return self.op_slice.predict(a=sums[:, None, None], b=np.ones((len(sums), 1, 1)))
        if isinstance(self.op_slice.op, ScaledMatmul):
            return self.op_slice.at_elements(self.op_slice.op.finish(sums[:, None, None], self.op_slice.wide))
        return self.op_slice.at_elements(
            sums / self.terms.shape[1] if isinstance(self.op_slice.op, Mean) else sums
        )

    def hypotheses(self) -> Iterator[Hypothesis]:
        elements = self.op_slice.elements
        weights = self.gain / elements.allowance
        deficit = (elements.reference - elements.actual) / elements.allowance
        for lost in likeliest_terms(self.terms * weights[:, None], deficit):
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

    def intermediates(self) -> Iterator[Intermediate]:
        length = self.terms.shape[1]
        yield Intermediate("the sum", self.totals, self.finish, np.abs(self.terms.cumsum(1)).max(1))
        if "x" not in self.op_slice.inputs:
            yield Intermediate("each product", self.terms, lambda terms: self.finish(terms.sum(1)))
        if isinstance(self.op_slice.op, ScaledMatmul):
            a, b = self._factors
            yield Intermediate("the dequantised a", a, lambda x: self.finish((x * b).sum(1)))
            yield Intermediate("the dequantised b", b, lambda x: self.finish((a * x).sum(1)))
            yield Intermediate(
                "each dequantised operand", self._factors, lambda x: self.finish(x.prod(0).sum(1))
            )
        if isinstance(self.op_slice.op, Mean):
            yield Intermediate(
                f"the factor 1 / {length:,}",
                np.array(1 / length),
                lambda x: self.op_slice.at_elements(self.totals * x),
            )

    def _extra_terms(self, weights: Array, surplus: Array) -> Iterator[Hypothesis]:
        for repeated in likeliest_terms(self.terms * weights[:, None], surplus):
            prediction = self.finish(self.totals + self.terms[:, repeated.terms].sum(1))
            clause = f"the output matches a sum that counts {repeated.words} twice"
            yield Hypothesis("extra_term", clause, prediction, repeated.cost + 1)
        if beyond := values_beyond(self.op_slice):
            extra = math.prod(beyond.values(), start=np.ones(1))
            for count, sums in likeliest_overrun(extra, weights, surplus):
                yield from overrun_hypothesis(
                    self.op_slice, "a sum", count, self.terms.shape[1], self.finish(self.totals + sums)
                )

    def _misrounded(self) -> Iterator[Hypothesis]:
        """Each addition that rounds one way moves the sum by half a step of it, on average."""
        partial = self.terms.cumsum(1)
        halves = ulp_at(partial, np.dtype(np.float32)) / 2
        if "x" in self.op_slice.inputs:
            # Unlike a product, a stored term has no bits below its own step to lose.
            halves = np.maximum(halves - ulp_at(self.terms, dtype_of(self.op_slice.inputs["x"])) / 2, 0)
        losses = {"toward zero": -np.sign(partial) * halves, "down": -halves, "up": halves}
        for way, loss in losses.items() if partial.shape[1] >= 16 else ():
            clause = f"the errors are those of {partial.shape[1]:,} additions in float32 that round {way}"
            yield Hypothesis(
                "rounding", clause, self.finish(self.totals + loss.sum(1)), 2 + (way != "toward zero")
            )

    def accumulated(self, name: str) -> Iterator[Array]:
        """The output with the sums accumulated in this format, in several orders."""
        return (self.finish(sums) for sums in narrow_sums(self.terms, name))

    def roundings(self) -> tuple[Array, Array]:
        """The least and the most that rounding to a unit roundoff of 1 adds, whatever the order of the sum.

        Every order rounds values at least as large as the terms; term by term rounds the largest ones.
        """
        least = np.sqrt((self.terms**2).sum(1))
        most = np.sqrt((self.terms.cumsum(1) ** 2).sum(1)) + least
        return np.abs(self.gain) * least, np.abs(self.gain) * most

"""Hypotheses for attention: another mask, another scale, and keys left out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.crop import Crop
from ulpwatch.diagnose.hypothesis import FITTED, Hypothesis
from ulpwatch.diagnose.points import spread
from ulpwatch.diagnose.sums import likeliest_lost
from ulpwatch.diagnose.values import slope
from ulpwatch.diagnose.wording import number
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.normalisation import softmax
from ulpwatch.tensors.dtypes import Array, widen


@dataclass(frozen=True)
class Heads:
    """Under a mask, query i sees the keys up to i + reach."""

    crop: Crop
    op: Attention

    @cached_property
    def products(self) -> Array:
        return np.asarray(self.crop.wide["q"] @ self.crop.wide["k"].mT)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.crop.wide["q"].shape[-1]) if self.op.scale is None else self.op.scale

    @cached_property
    def reaches(self) -> dict[str, int]:
        return {"top_left": 0, "bottom_right": self.products.shape[-1] - self.crop.failure.shape[-2]}

    @cached_property
    def visible(self) -> Array:
        return self._mask(self.reaches[self.op.align] if self.op.causal else self.products.shape[-1])

    def hypotheses(self) -> Iterator[Hypothesis]:
        yield from self._masks()
        yield from self._scales()
        yield from self._lost_keys()

    def _mask(self, reach: int) -> Array:
        rows = self.crop.numbers[0, :, :1] // self.crop.numbers.shape[-1] % self.crop.failure.shape[-2]
        return np.asarray(np.arange(self.products.shape[-1]) <= rows + reach)

    def _weights(self, visible: Array, scale: float) -> Array:
        return softmax(np.where(visible, self.products * scale, -np.inf), -1)

    def _attend(self, visible: Array, scale: float) -> Array:
        """A kernel may give anything for a query that its mask wrongly leaves with no key."""
        output = self._weights(visible, scale) @ self.crop.wide["v"]
        blind = np.where(self.visible.any(-1, keepdims=True), widen(self.crop.stored), 0.0)
        return self.crop.flat(np.where(visible.any(-1, keepdims=True), output, blind))

    def _masks(self) -> Iterator[Hypothesis]:
        masks = {f"a causal mask aligned {name.replace('_', ' ')}": x for name, x in self.reaches.items()}
        if self.op.causal:
            reach = self.reaches[self.op.align]
            masks["a causal mask that is off by one: each query sees 1 key too many"] = reach + 1
            masks["a causal mask that is off by one: each query sees 1 key too few"] = reach - 1
            masks[f"no causal mask: each query sees all {self.products.shape[-1]:,} keys"] = 2**40
        choices = {words: self._mask(reach) for words, reach in masks.items()}
        choices["a causal mask that hides the earlier keys, not the later"] = ~self._mask(-1)
        for words, visible in choices.items():
            if np.any(visible != self.visible) and visible.any(-1).mean() >= 0.5:
                yield Hypothesis("formula", f"the output matches {words}", self._attend(visible, self.scale))

    def _scales(self) -> Iterator[Hypothesis]:
        dim, points = self.crop.wide["q"].shape[-1], self.crop.points
        usual = {1.0, 1 / dim, dim**-0.5, self.scale * math.log(2), self.scale / math.log(2), self.scale}
        predictions = {scale: self._attend(self.visible, scale) for scale in usual}
        fitted = min(usual, key=lambda x: np.nansum(np.abs(points.actual - predictions[x]) / points.unit))
        # Gauss-Newton, from the nearest of the usual scales.
        for _ in range(4):
            start = self._attend(self.visible, fitted)
            change = (self._attend(self.visible, fitted * (1 + 1e-6)) - start) / 1e-6
            fitted *= 1 + float(np.clip(np.nan_to_num(slope(points, change, start)), -0.5, 1))
        predictions.setdefault(fitted, self._attend(self.visible, fitted))
        for scale, prediction in predictions.items():
            if scale != self.scale:
                clause = f"the output matches scale = {number(scale, 5)}, not {number(self.scale, 5)}"
                yield Hypothesis("formula", clause, prediction, 0 if scale in usual else FITTED)

    def _lost_keys(self) -> Iterator[Hypothesis]:
        """A key may be missing from both sums, or from that over the values alone."""
        weights, v = np.nan_to_num(self._weights(self.visible, self.scale)), self.crop.wide["v"]
        actual, right = widen(self.crop.stored), weights @ v
        some = spread(np.arange(actual.size), max(8, 2**16 // v.shape[1]))
        head, query, column = index = np.unravel_index(some, actual.shape)
        shares, values, deficit = weights[head, query], v[head, :, column], (right - actual)[index]
        for lost in likeliest_lost(shares * (values - actual[index][:, None]), deficit):
            visible = self.visible.copy()
            visible[:, lost.terms] = False
            if visible.any(-1).mean() >= 0.5:
                clause = f"the output matches attention over the keys without {lost.words}"
                yield Hypothesis("missing_term", clause, self._attend(visible, self.scale), lost.cost + 1)
        for lost in likeliest_lost(shares * values, deficit):
            prediction = self.crop.flat(right - weights[..., lost.terms] @ v[:, lost.terms])
            clause = f"the output matches a sum over the values without {lost.words}"
            yield Hypothesis("missing_term", clause, prediction, lost.cost + 1)
        q = self.crop.wide["q"].copy()
        q[..., -1] = 0
        clause = f"the output matches scores without the last of {q.shape[-1]:,} terms"
        yield Hypothesis("missing_term", clause, self.crop.predict(q=q))

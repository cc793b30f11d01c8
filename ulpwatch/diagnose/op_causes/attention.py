"""Hypotheses for attention: another mask, another sharing of heads, and keys left out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.failure import random_subset
from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_causes.intermediates import Intermediate
from ulpwatch.diagnose.op_causes.sums import likeliest_terms
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.normalisation import below_maximum, softmax
from ulpwatch.tensors.dtypes import Array, widen

_LARGEST_COPY = 2**24


@dataclass(frozen=True)
class AttentionFamily:
    """Under a causal mask, query i sees the keys up to i + diagonal."""

    op_slice: OpSlice
    op: Attention

    @cached_property
    def products(self) -> Array:
        return np.asarray(self.op_slice.wide["q"] @ self.op_slice.wide["k"].mT)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.op_slice.wide["q"].shape[-1]) if self.op.scale is None else self.op.scale

    @cached_property
    def scores(self) -> Array:
        return self.products * self.scale

    @cached_property
    def values(self) -> Array:
        """v, with zeros for the NaNs that the unused slots of a cache may hold."""
        v = self.op_slice.wide["v"]
        return np.where(self.visible.any(0, keepdims=True).T | np.isfinite(v), v, 0.0)

    @cached_property
    def diagonals(self) -> dict[str, int]:
        return {"top_left": 0, "bottom_right": self.products.shape[-1] - self.op_slice.failure.shape[-2]}

    @cached_property
    def visible(self) -> Array:
        return self._mask(self.diagonals[self.op.align] if self.op.causal else self.products.shape[-1])

    def hypotheses(self) -> Iterator[Hypothesis]:
        yield from self._masks()
        yield from self._lost_keys()
        yield from self._shared_heads()

    def intermediates(self) -> Iterator[Intermediate]:
        at_elements, v, k = self.op_slice.at_elements, self.values, self.op_slice.wide["k"]

        def attend(scores: Array) -> Array:
            return at_elements(self._weights(self.visible, scores) @ v)

        raw = np.exp(below_maximum(np.where(self.visible, self.scores, -np.inf), -1))
        raw = np.where(self.visible, raw, 0.0)
        sums, totals = raw @ v, np.maximum(raw.sum(-1, keepdims=True), 1)
        yield Intermediate("the sum over the values", sums, lambda x: at_elements(x / totals))
        yield Intermediate("each product of q and k", self.products, lambda x: attend(x * self.scale))
        yield Intermediate("each score", self.scores, attend)
        yield Intermediate(
            "q times the scale", self.op_slice.wide["q"] * self.scale, lambda x: attend(x @ k.mT)
        )
        yield Intermediate("each exponential", raw, lambda x: at_elements(x @ v / totals))
        yield Intermediate("each weight", raw / totals, lambda x: at_elements(x @ v))
        yield Intermediate("the denominator", totals, lambda x: at_elements(sums / x))
        yield Intermediate("the denominator's reciprocal", 1 / totals, lambda x: at_elements(sums * x))

    def _shared_heads(self) -> Iterator[Hypothesis]:
        x = self.op_slice.whole.inputs
        heads, shared = (math.prod(x[name].shape[-3:-2]) for name in "qk")
        if 1 < shared < heads and max(x["k"].size, x["v"].size) * heads // shared <= _LARGEST_COPY:
            tiled = {name: x[name][..., np.arange(heads) % shared, :, :] for name in "kv"}
            clause = (
                f"the output matches query head h using key head h % {shared}, not h // {heads // shared}"
            )
            yield Hypothesis("formula", clause, self.op_slice.predict_whole(None, **tiled))

    def _mask(self, diagonal: int) -> Array:
        rows = (
            self.op_slice.numbers[0, :, :1]
            // self.op_slice.numbers.shape[-1]
            % self.op_slice.failure.shape[-2]
        )
        return np.asarray(np.arange(self.products.shape[-1]) <= rows + diagonal)

    def _weights(self, visible: Array, scores: Array) -> Array:
        return np.where(visible, softmax(np.where(visible, scores, -np.inf), -1), 0.0)

    def _attend(self, visible: Array) -> Array:
        """The output under this mask. A query that is wrongly left with no key may give anything."""
        output = self._weights(visible, self.scores) @ self.values
        without_keys = np.where(self.visible.any(-1, keepdims=True), widen(self.op_slice.raw_actual), 0.0)
        return self.op_slice.at_elements(np.where(visible.any(-1, keepdims=True), output, without_keys))

    def _is_testable(self, visible: Array) -> bool:
        """Whether most queries, and most wrong elements, see a key. The others would fit anything."""
        sees = self.op_slice.at_elements(
            np.broadcast_to(visible.any(-1, keepdims=True), self.op_slice.numbers.shape)
        )
        wrong = self.op_slice.elements.wrong
        return bool(sees.mean() >= 0.5 and 2 * sees[wrong].sum() >= wrong.sum())

    def _masks(self) -> Iterator[Hypothesis]:
        masks = {f"a causal mask aligned {name.replace('_', ' ')}": x for name, x in self.diagonals.items()}
        if self.op.causal:
            diagonal = self.diagonals[self.op.align]
            masks["a causal mask that is off by one: each query sees 1 key too many"] = diagonal + 1
            masks["a causal mask that is off by one: each query sees 1 key too few"] = diagonal - 1
            masks[f"no causal mask: each query sees all {self.products.shape[-1]:,} keys"] = 2**40
        choices = {words: self._mask(diagonal) for words, diagonal in masks.items()}
        choices["a causal mask that hides the earlier keys, not the later"] = ~self._mask(-1)
        for words, visible in choices.items():
            if np.any(visible != self.visible) and self._is_testable(visible):
                yield Hypothesis("formula", f"the output matches {words}", self._attend(visible))

    def _lost_keys(self) -> Iterator[Hypothesis]:
        """A key may be missing from both sums, or from that over the values alone."""
        weights, v = np.nan_to_num(self._weights(self.visible, self.scores)), self.values
        actual, right = widen(self.op_slice.raw_actual), weights @ v
        some = random_subset(np.arange(actual.size), max(8, 2**16 // v.shape[1]))
        head, query, column = index = np.unravel_index(some, actual.shape)
        shares, values, deficit = weights[head, query], v[head, :, column], (right - actual)[index]
        for lost in likeliest_terms(shares * (values - actual[index][:, None]), deficit):
            visible = self.visible.copy()
            visible[:, lost.terms] = False
            if self._is_testable(visible):
                clause = f"the output matches attention over the keys without {lost.words}"
                yield Hypothesis("missing_term", clause, self._attend(visible), lost.cost + 1)
        for lost in likeliest_terms(shares * values, deficit):
            prediction = self.op_slice.at_elements(right - weights[..., lost.terms] @ v[:, lost.terms])
            clause = f"the output matches a sum over the values without {lost.words}"
            yield Hypothesis("missing_term", clause, prediction, lost.cost + 1)
        q = self.op_slice.wide["q"].copy()
        q[..., -1] = 0
        clause = f"the output matches scores without the last of {q.shape[-1]:,} terms"
        yield Hypothesis("missing_term", clause, self.op_slice.predict(q=q))

"""Scaled dot-product attention."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Op, Tensors, Types
from ulpwatch.ops.normalisation import softmax, weight_errors
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, Shape
from ulpwatch.validation import AnyCase, Finite

# The score matrix is never held whole: at long sequences it dwarfs the inputs.
_SCORES_AT_ONCE = 2**20


class Attention(Op):
    """On [..., heads, seq, dim]. Query heads may share key heads. A query that sees no key gives zeros."""

    name = "attention"
    inputs: ClassVar[tuple[str, ...]] = ("q", "k", "v")

    causal: bool = False
    align: Annotated[Literal["top_left", "bottom_right"], AnyCase] = "top_left"
    scale: Finite | None = None

    def output_shape(self, types: Types) -> Shape:
        q, k, v = (types[name].shape for name in self.inputs)
        fits = len(q) == len(k) >= 2 and k[:-1] == v[:-1] and q[:-3] == k[:-3] and q[-1] == k[-1] > 0
        if not fits or (len(q) > 2 and q[-3] != k[-3] and (not k[-3] or q[-3] % k[-3])):
            raise InputError(
                "attention needs q [..., heads, L, dim], k [..., kv_heads, S, dim] and v [..., kv_heads, S, "
                f"dim_v], with kv_heads dividing heads; got {list(q)}, {list(k)} and {list(v)}"
            )
        return (*q[:-1], v[-1])

    def scalars(self, types: Types) -> dict[str, Any]:
        return {**super().scalars(types), "scale": self._scale(types["q"].shape[-1])}

    def reference(self, x: Tensors) -> Array:
        output = np.zeros((*x["q"].shape[:-1], x["v"].shape[-1]))
        for where, _, _, v, scores in self._strips(x):
            output[where] = softmax(scores, -1) @ v
        return output

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        noise = np.zeros(reference.shape)
        dim, keys = x["q"].shape[-1], x["k"].shape[-2]
        score_error = (arithmetic.sum_error(dim) + 2 * arithmetic.u + arithmetic.operand_error) * abs(
            self._scale(dim)
        )
        sum_error = arithmetic.sum_error(keys) + arithmetic.u * math.sqrt(keys) + arithmetic.operand_error
        for where, q, k, v, scores in self._strips(x):
            weights = softmax(scores, -1)
            shifts = weights * (
                score_error * (np.abs(q) @ np.abs(k).T) + weight_errors(scores, -1, arithmetic)
            )
            errors = shifts + sum_error * weights + arithmetic.intermediate_error(weights)
            noise[where] = errors @ np.abs(v) + shifts.sum(-1, keepdims=True) * np.abs(reference[where])
        return np.asarray(noise + keys * arithmetic.underflow / 2)

    def _scale(self, dim: int) -> float:
        return 1 / math.sqrt(dim) if self.scale is None else self.scale

    def _strips(self, x: Tensors) -> Iterator[tuple[tuple[int | slice, ...], Array, Array, Array, Array]]:
        """For a few queries of one head: their place in the output, q, k, v and the masked scores."""
        queries, keys = x["q"].shape[-2], x["k"].shape[-2]
        reach = keys - queries if self.align == "bottom_right" else 0
        first_seeing = max(0, -reach) if self.causal else 0
        step = max(1, _SCORES_AT_ONCE // max(keys, 1))
        for head in np.ndindex(x["q"].shape[:-2]):
            shared = (*head[:-1], head[-1] * x["k"].shape[-3] // x["q"].shape[-3]) if head else ()
            k, v = x["k"][shared], x["v"][shared]
            for first in range(first_seeing, queries, step):
                where = (*head, slice(first, first + step))
                q = x["q"][where]
                scores = q @ k.T * self._scale(q.shape[-1])
                if self.causal:
                    scores[np.arange(keys) > np.arange(first, first + len(q))[:, None] + reach] = -np.inf
                yield where, q, k, v, scores

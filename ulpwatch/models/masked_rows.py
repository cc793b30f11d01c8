"""Attention has no one result for a row that is wholly masked, as left padding gives.

Fused kernels give it no weights at all. Eager code adds the lowest float to each score, which makes them
equal. Only a row of padding is free. In any other, a mean of masked values is a leak.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Weights = Literal["zero", "equal"]
# Just above the lowest float16. A milder mask leaves the scores their say.
_HIDDEN_BELOW = -65000.0
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


class MaskedRows(TorchFunctionMode):  # type: ignore[misc]
    """Gives such rows these weights. Every element still has a reference."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        # The largest share of any attention's rows that they have been.
        self.weights, self.share = weights, 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if function in _SOFTMAXES:
            return self._softmax(function, *args, **options or {})
        if function is functional.scaled_dot_product_attention:
            return self._attention(*args, **options or {})
        return function(*args, **options or {})

    def _padding_rows(self, scores: Tensor | None) -> Tensor | None:
        """The tokens that see none and that none sees, in a sequence that has others."""
        if scores is None or scores.ndim < 2 or scores.shape[-2] > scores.shape[-1]:
            return None
        hidden, count = ~scores if scores.dtype == torch.bool else scores < _HIDDEN_BELOW, scores.shape[-2]
        blind, unseen = hidden.all(-1, keepdim=True), hidden.all(-2, keepdim=True).mT
        # A cache adds keys before the queries' own, or has room after them.
        rows = blind & (unseen[..., :count, :] | unseen[..., -count:, :]) & ~blind.all(-2, keepdim=True)
        if not rows.any():
            return None
        self.share = max(self.share, int(rows.sum()) / rows.numel())
        return rows

    def _softmax(
        self, softmax: Any, input: Tensor, dim: int | None = None, *args: Any, **options: Any
    ) -> Any:
        rows = self._padding_rows(input) if dim in (-1, input.ndim - 1) else None
        if rows is None:
            return softmax(input, dim, *args, **options)
        weights = softmax(input.masked_fill(rows, 0), dim, *args, **options)
        return weights.masked_fill(rows, 0) if self.weights == "zero" else weights

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> Tensor:
        rows = self._padding_rows(attn_mask)
        if rows is not None and attn_mask is not None:
            attn_mask = attn_mask.masked_fill(rows, attn_mask.dtype == torch.bool)
        output = functional.scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)
        if rows is None or self.weights == "zero":
            return output if rows is None else output.masked_fill(rows, 0)
        if options.get("enable_gqa"):
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        # The mask absorbs the scores, but autograd still gives them gradients.
        scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
        return torch.where(rows, (scores - scores.detach()).softmax(-1) @ value, output)

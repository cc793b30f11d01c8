"""Causal attention: PyTorch's own, with grouped heads and a sliding window, and with capped scores."""

import math
from functools import partial
from typing import ClassVar

import torch
from torch.nn import functional

from benchmarks.functions.kernel import TILE, Kernel, row_sum, tf32, tiled_matmul, truncated, whole_tiles
from benchmarks.functions.problem import Draw, Problem


def causal_attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def window_attention(q, k, v, window):
    groups = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    positions = torch.arange(q.shape[2])
    distance = positions[:, None] - positions
    scores = scores.masked_fill((distance < 0) | (distance >= window), -math.inf)
    return torch.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ v


def softcap_attention(q, k, v, softcap):
    scores = torch.einsum("bhqd,bhkd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
    scores = softcap * torch.tanh(scores / softcap)
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    weights = torch.where(visible, scores, -math.inf).softmax(-1)
    return torch.einsum("bhqk,bhkd->bhqd", weights, v.float()).to(q.dtype)


class FlashAttention(Kernel):
    """An online softmax over tiles of keys. Weights enter each product in the inputs' dtype.

    The backward pass recomputes the weights, and takes the row term from the stored output.
    """

    forward_bugs: ClassVar = {
        "mask_sees_next_key": "formula",
        "mask_skipped": "formula",
        "scale_from_padded_width": "formula",
        "accumulator_not_rescaled": "formula",
        "keys_skip_tail": "missing_term",
        "scores_in_bfloat16": "low_precision",
        "operands_in_tf32": "low_precision",
        "weights_truncated": "rounding",
    }
    backward_bugs: ClassVar = {
        "dscores_without_row_term": "missing_term",
        "dq_without_scale": "scaled",
        "backward_mask_skipped": "formula",
        "saved_logsumexp_in_bfloat16": "low_precision",
        "dq_tile_overwritten": "missing_term",
        "dv_skips_tail_queries": "missing_term",
    }

    def scores(self, q, k, masked=True):
        """The masked scores, and their derivative by the product of `q` and `k`."""
        width = q.shape[-1]
        scale = (width + -width % 32 if self.bug == "scale_from_padded_width" else width) ** -0.5
        scores, slope = self.narrowed("scores_in_bfloat16", tiled_matmul(q, k.mT) * scale), scale
        if self.softcap and self.bug != "softcap_skipped":
            cap = 50.0 if self.bug == "softcap_of_50" else self.softcap
            tanh = self.narrowed("tanh_in_float16", torch.tanh(scores / cap))
            scores, slope = cap * tanh, scale * (1 - self.unless("dscores_without_tanh_slope", tanh * tanh))
        positions = torch.arange(q.shape[2])
        distance = positions[:, None] - positions
        nearest = -1 if self.bug == "mask_sees_next_key" else 0
        hidden = (distance < nearest) | (distance >= self.window + (self.bug == "window_one_too_wide"))
        # Finite, so that a tile with no visible key makes no NaN.
        return scores.masked_fill(hidden & masked, -1e30), slope

    def forward(self, q, k, v, window=math.inf, softcap=0.0):
        self.window, self.softcap = math.inf if self.bug == "window_ignored" else window, softcap
        self.groups = q.shape[1] // k.shape[1]
        heads = torch.arange(q.shape[1])
        heads = heads % k.shape[1] if self.bug == "key_head_by_modulo" else heads // self.groups
        k, v = k[:, heads], v[:, heads]
        if self.bug == "operands_in_tf32":
            q, k, v = tf32(q), tf32(k), tf32(v)
        scores, _ = self.scores(q, k, self.bug != "mask_skipped")
        peak, total, out = torch.full_like(q[..., :1], -math.inf), 0, torch.zeros_like(q)
        length = whole_tiles(k.shape[2]) if self.bug == "keys_skip_tail" else k.shape[2]
        for start in range(0, length, TILE):
            tile = scores[..., start : start + TILE]
            new_peak = torch.maximum(peak, tile.amax(-1, keepdim=True))
            weights, rescale, peak = torch.exp(tile - new_peak), torch.exp(peak - new_peak), new_peak
            total = total * rescale + weights.sum(-1, keepdim=True)
            weights = truncated(weights, self.dtype) if self.bug == "weights_truncated" else weights
            if self.bug != "accumulator_not_rescaled":
                out = out * rescale
            out = out + self.stored(weights) @ v[:, :, start : start + TILE]
            out = self.narrowed("accumulator_in_bfloat16", out)
        out = out / total
        self.saved = (
            q,
            k,
            v,
            self.stored(out),
            self.narrowed("saved_logsumexp_in_bfloat16", peak + total.log()),
        )
        return out

    def backward(self, dout):
        q, k, v, out, logsumexp = self.saved
        self.window += self.bug == "backward_window_one_too_wide"
        scores, slope = self.scores(q, k, self.bug != "backward_mask_skipped")
        self.window -= self.bug == "backward_window_one_too_wide"
        weights = torch.exp(scores - logsumexp)
        row_term = self.narrowed("row_term_in_bfloat16", row_sum(dout * out))
        dweights = tiled_matmul(dout, v.mT) - self.unless("dscores_without_row_term", row_term)
        dscores = self.stored(weights * dweights * slope)
        if self.bug == "dq_tile_overwritten":
            tiles = torch.arange(q.shape[2]) // TILE
            dq = tiled_matmul(dscores * (tiles[:, None] == tiles), k)
        else:
            dq = tiled_matmul(dscores, k) / (slope if self.bug == "dq_without_scale" else 1)
        end = whole_tiles(q.shape[2]) if self.bug == "dv_skips_tail_queries" else None
        dv = tiled_matmul(self.stored(weights[:, :, :end]).mT, dout[:, :, :end])
        return {"q": dq, "k": self.sum_groups(tiled_matmul(dscores.mT, q)), "v": self.sum_groups(dv)}

    def sum_groups(self, gradient):
        grouped = gradient.unflatten(1, (-1, self.groups))
        if self.bug == "group_gradient_overwritten":
            return grouped[:, :, -1]
        return grouped.mean(2) if self.bug == "group_gradient_averaged" else grouped.sum(2)


class WindowAttention(FlashAttention):
    forward_bugs: ClassVar = {
        "window_one_too_wide": "formula",
        "window_ignored": "formula",
        "key_head_by_modulo": "formula",
        "accumulator_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "backward_window_one_too_wide": "formula",
        "group_gradient_overwritten": "missing_term",
        "group_gradient_averaged": "scaled",
        "dscores_without_row_term": "missing_term",
    }


class SoftcapAttention(FlashAttention):
    forward_bugs: ClassVar = {
        "softcap_skipped": "formula",
        "softcap_of_50": "formula",
        "mask_sees_next_key": "formula",
        "tanh_in_float16": "low_precision",
        "scores_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "dscores_without_tanh_slope": "missing_term",
        "row_term_in_bfloat16": "low_precision",
    }


def _inputs(draw: Draw, heads: int, key_heads: int, largest: float):
    length, width, scale = draw.size(40, 90), (24, 40, 56)[draw.integers(3, 1)], draw.scale(0.7, largest)
    return {
        "q": draw.normal(1, heads, length, width, scale=scale),
        "k": draw.normal(1, key_heads, length, width, scale=scale),
        "v": draw.normal(1, key_heads, length, width, scale=draw.scale(0.3, 3)),
    }


_QKV = ("q", "k", "v")
_causal_inputs = partial(_inputs, heads=3, key_heads=3, largest=2)
_window_inputs = partial(_inputs, heads=4, key_heads=2, largest=2)
_softcap_inputs = partial(_inputs, heads=2, key_heads=2, largest=3)
PROBLEMS = (
    Problem("causal_attention", causal_attention, _causal_inputs, FlashAttention, _QKV),
    Problem("window_attention", window_attention, _window_inputs, WindowAttention, _QKV, {"window": 27}),
    Problem(
        "softcap_attention", softcap_attention, _softcap_inputs, SoftcapAttention, _QKV, {"softcap": 30.0}
    ),
)

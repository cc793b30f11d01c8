"""Top-k routing, an embedding, and the scatter-add that combines experts' outputs."""

from typing import ClassVar

import torch
from torch.nn import functional

from benchmarks.functions.kernel import Kernel, row_sum, sequential_sum, whole_tiles
from benchmarks.functions.problem import Draw, Problem


def route(logits, top_k):
    probabilities = torch.softmax(logits.float(), -1)
    weights, experts = probabilities.topk(top_k, -1)
    weights = weights / weights.sum(-1, keepdim=True)
    return {"weights": weights.to(logits.dtype), "experts": experts}


def embedding(table, tokens):
    return functional.embedding(tokens, table, padding_idx=0) * table.shape[1] ** 0.5


def combine_experts(rows, weights, residual, tokens):
    return residual.float().index_add(0, tokens, rows.float() * weights.float()[:, None]).to(rows.dtype)


class Route(Kernel):
    """Takes the largest logit k times, the first of equal ones, and a softmax over those alone."""

    forward_bugs: ClassVar = {
        "not_renormalised": "formula",
        "experts_skip_tail": "formula",
        "denominator_skips_last": "missing_term",
        "exponentials_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {"dlogits_without_row_term": "missing_term", "dlogits_next_expert": "shifted"}

    def forward(self, logits, top_k):
        remaining, chosen = logits.clone(), []
        if self.bug == "experts_skip_tail":
            remaining[:, whole_tiles(logits.shape[1]) :] = -torch.inf
        for _ in range(top_k):
            chosen.append(remaining.argmax(1, keepdim=True))
            remaining.scatter_(1, chosen[-1], -torch.inf)
        experts = torch.cat(chosen, 1)
        every = self.narrowed("exponentials_in_bfloat16", torch.exp(logits - logits.gather(1, chosen[0])))
        top = every.gather(1, experts)
        terms = top[:, :-1] if self.bug == "denominator_skips_last" else top
        weights = top / row_sum(every if self.bug == "not_renormalised" else terms)
        self.saved = logits, experts, weights
        return {"weights": weights, "experts": experts}

    def backward(self, dweights, *_):
        logits, experts, weights = self.saved
        dtop = weights * (dweights - self.unless("dlogits_without_row_term", row_sum(dweights * weights)))
        if self.bug == "dlogits_next_expert":
            experts = (experts + 1) % logits.shape[1]
        return {"logits": torch.zeros_like(logits).scatter(1, experts, dtop)}


class Scatter(Kernel):
    def scatter_add(self, total, indices, rows):
        """Adds the rows from last to first, which is one of the orders that atomic additions may take."""
        start, total = total, total.clone()
        for index, row in reversed(list(zip(indices.tolist(), rows, strict=True))):
            before = start if self.bug == "scatter_not_atomic" else total
            total[index] = self.narrowed("scatter_summed_in_bfloat16", before[index] + row)
        return total


class Embedding(Scatter):
    forward_bugs: ClassVar = {"scale_skipped": "scaled"}
    backward_bugs: ClassVar = {
        "scatter_not_atomic": "missing_term",
        "scatter_summed_in_bfloat16": "low_precision",
        "padding_gets_gradient": "formula",
    }

    def forward(self, table, tokens):
        self.saved = table, tokens
        return table[tokens] * (1 if self.bug == "scale_skipped" else table.shape[1] ** 0.5)

    def backward(self, dy):
        table, tokens = self.saved
        dtable = self.scatter_add(torch.zeros_like(table), tokens, dy * table.shape[1] ** 0.5)
        if self.bug != "padding_gets_gradient":
            dtable[0] = 0
        return {"table": dtable}


class CombineExperts(Scatter):
    forward_bugs: ClassVar = {
        "scatter_not_atomic": "missing_term",
        "scatter_summed_in_bfloat16": "low_precision",
        "residual_not_added": "missing_term",
    }
    backward_bugs: ClassVar = {"drows_without_weights": "formula", "dweights_skips_tail": "missing_term"}

    def forward(self, rows, weights, residual, tokens):
        self.saved = rows, weights[:, None], tokens
        return self.scatter_add(self.unless("residual_not_added", residual), tokens, rows * weights[:, None])

    def backward(self, dy):
        rows, weights, tokens = self.saved
        end = whole_tiles(rows.shape[1]) if self.bug == "dweights_skips_tail" else None
        return {
            "rows": dy[tokens] * (1 if self.bug == "drows_without_weights" else weights),
            "weights": sequential_sum((dy[tokens] * rows)[:, :end], 1),
            "residual": dy,
        }


def _route_inputs(draw: Draw):
    return {"logits": draw.normal(draw.size(70, 200), draw.size(18, 62), scale=draw.scale(0.7, 3))}


def _embedding_inputs(draw: Draw):
    words = draw.size(40, 90)
    tokens = draw.integers(words, draw.size(150, 300))
    tokens[-5:] = 0
    return {"table": draw.normal(words, draw.size(35, 90), scale=draw.scale(0.02, 1)), "tokens": tokens}


def _combine_inputs(draw: Draw):
    count, width, scale = draw.size(35, 60), draw.size(50, 100), draw.scale(0.3, 3)
    return {
        "rows": draw.normal(6 * count, width, scale=scale),
        "weights": draw.normal(count, 6).softmax(1).flatten(),
        "residual": draw.normal(count, width, scale=scale),
        "tokens": torch.from_numpy(draw.rng.permutation(6 * count) % count),
    }


PROBLEMS = (
    Problem("route", route, _route_inputs, Route, ("logits",), {"top_k": 4}),
    Problem("embedding", embedding, _embedding_inputs, Embedding, ("table",)),
    Problem(
        "combine_experts", combine_experts, _combine_inputs, CombineExperts, ("rows", "weights", "residual")
    ),
)

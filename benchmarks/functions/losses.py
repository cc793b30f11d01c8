"""Softmax, and the losses that are built on it."""

from typing import ClassVar

import torch
from torch.nn import functional

from benchmarks.functions.kernel import TILE, Kernel, row_sum, sequential_sum, tiled_matmul, whole_tiles
from benchmarks.functions.problem import Draw, Problem

IGNORED = -100


def softmax(x):
    return torch.softmax(x, -1)


def cross_entropy(logits, target, label_smoothing):
    return functional.cross_entropy(
        logits.float(), target, ignore_index=IGNORED, label_smoothing=label_smoothing, reduction="none"
    )


def linear_cross_entropy(x, weight, target):
    logits = x @ weight.T
    return functional.cross_entropy(logits.float(), target, ignore_index=IGNORED)


def kl_divergence(log_q, p):
    return functional.kl_div(log_q, p, reduction="none").sum(-1)


def online_softmax(x, bug):
    """Each row's maximum and the sum of its exponentials, in one pass over tiles."""
    peak, total = torch.full((len(x), 1), -torch.inf), torch.zeros(len(x), 1)
    if bug == "padding_unmasked":
        x = functional.pad(x, (0, -x.shape[1] % 64))
    if bug == "denominator_skips_tail":
        x = x[:, : whole_tiles(x.shape[1])]
    for tile in x.split(2 * TILE, 1):
        new_peak = torch.maximum(peak, tile.amax(1, keepdim=True))
        if bug != "denominator_not_rescaled":
            total = total * torch.exp(peak - new_peak)
        total, peak = total + torch.exp(tile - new_peak).sum(1, keepdim=True), new_peak
        if bug == "denominator_summed_in_bfloat16":
            total = total.bfloat16().float()
    return peak, total


class Softmax(Kernel):
    forward_bugs: ClassVar = {
        "padding_unmasked": "formula",
        "denominator_not_rescaled": "formula",
        "denominator_with_eps": "formula",
        "denominator_skips_tail": "missing_term",
        "denominator_summed_in_bfloat16": "low_precision",
        "exponent_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "dx_without_row_term": "missing_term",
        "row_term_skips_tail": "missing_term",
        "row_term_in_bfloat16": "low_precision",
    }

    def forward(self, x):
        peak, total = online_softmax(x, self.bug)
        if self.bug == "denominator_with_eps":
            total = total + 1e-4
        y = torch.exp(self.narrowed("exponent_in_bfloat16", x - peak)) * (1 / total)
        self.saved = self.stored(y)
        return y

    def backward(self, dy):
        y = self.saved
        end = whole_tiles(y.shape[1]) if self.bug == "row_term_skips_tail" else None
        row_term = self.narrowed("row_term_in_bfloat16", row_sum((dy * y)[:, :end]))
        return {"x": y * (dy - self.unless("dx_without_row_term", row_term))}


class CrossEntropy(Kernel):
    output_dtype = torch.float32
    forward_bugs: ClassVar = {
        "ignored_rows_counted": "formula",
        "smoothing_ignored": "formula",
        "smoothing_over_n_minus_1": "formula",
        "denominator_skips_tail": "missing_term",
        "logsumexp_in_float16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "ignored_rows_get_gradient": "formula",
        "dlogits_without_smoothing_term": "missing_term",
        "dlogits_without_target_term": "missing_term",
        "saved_logsumexp_in_bfloat16": "low_precision",
    }

    def forward(self, logits, target, label_smoothing):
        kept, target = (target != IGNORED)[:, None], target.clamp(min=0)[:, None]
        smoothing = self.unless("smoothing_ignored", label_smoothing)
        peak, total = online_softmax(logits, self.bug)
        logsumexp = self.narrowed("logsumexp_in_float16", peak + total.log())
        self.saved = logits, target, kept, self.narrowed("saved_logsumexp_in_bfloat16", logsumexp), smoothing
        n = logits.shape[1]
        share = smoothing / (n - 1 if self.bug == "smoothing_over_n_minus_1" else n)
        loss = (1 - smoothing) * (logsumexp - logits.gather(1, target))
        loss = loss + share * (n * logsumexp - row_sum(logits))
        return (loss if self.bug == "ignored_rows_counted" else loss * kept)[:, 0]

    def backward(self, dloss):
        logits, target, kept, logsumexp, smoothing = self.saved
        n = logits.shape[1]
        dlogits = torch.exp(logits - logsumexp) - self.unless("dlogits_without_smoothing_term", smoothing / n)
        dlogits -= self.unless("dlogits_without_target_term", (1 - smoothing) * (torch.arange(n) == target))
        if self.bug != "ignored_rows_get_gradient":
            dlogits *= kept
        return {"logits": dlogits * dloss[:, None]}


class LinearCrossEntropy(Kernel):
    """Takes a chunk of rows at a time, so that the logits never exist as a whole."""

    output_dtype = torch.float32
    forward_bugs: ClassVar = {
        "mean_counts_ignored_rows": "scaled",
        "loss_skips_tail_chunk": "missing_term",
        "padding_unmasked": "formula",
    }
    backward_bugs: ClassVar = {
        "dweight_chunk_overwritten": "missing_term",
        "dweight_summed_in_bfloat16": "low_precision",
        "gradients_not_averaged": "scaled",
        "ignored_rows_get_gradient": "formula",
    }

    def forward(self, x, weight, target):
        count = len(x) if self.bug == "mean_counts_ignored_rows" else int((target != IGNORED).sum())
        losses, self.chunks = [], []
        for rows, labels in zip(x.split(TILE // 2), target.split(TILE // 2), strict=True):
            chunk = CrossEntropy(self.dtype, self.bug)
            losses.append(chunk.forward(self.stored(tiled_matmul(rows, weight.T)), labels, 0.0).sum())
            self.chunks.append((rows, chunk))
        self.saved = weight, count
        if self.bug == "loss_skips_tail_chunk":
            losses.pop()
        return sequential_sum(torch.stack(losses), 0) / count

    def backward(self, dloss):
        weight, count = self.saved
        share = dloss if self.bug == "gradients_not_averaged" else dloss / count
        dx, dweight = [], torch.zeros_like(weight)
        for rows, chunk in self.chunks:
            dlogits = self.stored(chunk.backward(share.expand(len(rows)))["logits"])
            dx.append(tiled_matmul(dlogits, weight))
            dweight = self.unless("dweight_chunk_overwritten", dweight) + dlogits.T @ rows
            dweight = self.narrowed("dweight_summed_in_bfloat16", dweight)
        return {"x": torch.cat(dx), "weight": dweight}


class KlDivergence(Kernel):
    forward_bugs: ClassVar = {
        "log_of_zero": "nonfinite",
        "log_with_eps": "formula",
        "entropy_term_dropped": "missing_term",
        "loss_summed_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {"gradient_sign_flipped": "scaled"}

    def forward(self, log_q, p):
        self.saved = p
        log_p = torch.log(p + 1e-5 if self.bug == "log_with_eps" else p)
        terms = p * (self.unless("entropy_term_dropped", log_p) - log_q)
        if self.bug != "log_of_zero":
            terms = torch.where(p > 0, terms, 0)
        return row_sum(terms, torch.bfloat16 if self.bug == "loss_summed_in_bfloat16" else torch.float32)[
            :, 0
        ]

    def backward(self, dloss):
        return {"log_q": (1 if self.bug == "gradient_sign_flipped" else -1) * self.saved * dloss[:, None]}


def _logits(draw: Draw):
    return draw.normal(draw.size(35, 60), draw.size(150, 500), scale=draw.scale(0.7, 4))


def _target(draw: Draw, rows: int, classes: int):
    target = draw.integers(classes, rows)
    target[draw.integers(rows, rows // 6)] = IGNORED
    return target


def _cross_entropy_inputs(draw: Draw):
    logits = _logits(draw)
    return {"logits": logits, "target": _target(draw, *logits.shape)}


def _linear_inputs(draw: Draw):
    rows, width, classes = draw.size(50, 100), draw.size(35, 70), draw.size(150, 330)
    return {
        "x": draw.normal(rows, width, scale=draw.scale(0.7, 3)),
        "weight": draw.normal(classes, width, scale=width**-0.5),
        "target": _target(draw, rows, classes),
    }


def _kl_inputs(draw: Draw):
    student = _logits(draw)
    teacher = student + draw.normal(*student.shape, scale=draw.scale(0.5, 2))
    # A teacher's distribution is often cut off, which leaves exact zeros.
    teacher[draw.integers(20, *student.shape) == 0] = -torch.inf
    return {"log_q": student.log_softmax(-1), "p": teacher.softmax(-1)}


PROBLEMS = (
    Problem("softmax", softmax, lambda draw: {"x": _logits(draw)}, Softmax, ("x",), triton="Softmax"),
    Problem(
        "cross_entropy",
        cross_entropy,
        _cross_entropy_inputs,
        CrossEntropy,
        ("logits",),
        {"label_smoothing": 0.1},
        "CrossEntropy",
    ),
    Problem(
        "linear_cross_entropy", linear_cross_entropy, _linear_inputs, LinearCrossEntropy, ("x", "weight")
    ),
    Problem("kl_divergence", kl_divergence, _kl_inputs, KlDivergence, ("log_q",)),
)

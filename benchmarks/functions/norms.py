"""RMSNorm, a residual add fused with it, and LayerNorm."""

from typing import ClassVar

import torch
from torch.nn import functional

from benchmarks.functions.kernel import Kernel, column_partials, row_sum, sequential_sum, whole_tiles
from benchmarks.functions.problem import Draw, Problem


def llama_rms_norm(x, weight, eps):
    hidden = x.float()
    variance = hidden.pow(2).mean(-1, keepdim=True)
    hidden = hidden * torch.rsqrt(variance + eps)
    return weight * hidden.to(x.dtype)


def functional_rms_norm(x, weight, eps):
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def add_rms_norm(x, residual, weight, eps):
    hidden = x + residual
    scale = torch.rsqrt((hidden * hidden).mean(-1, keepdim=True) + eps)
    return hidden * scale * weight, hidden


def functional_layer_norm(x, weight, bias, eps):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def written_layer_norm(x, weight, bias, eps):
    hidden = x.float()
    mean = hidden.mean(-1, keepdim=True)
    variance = hidden.var(-1, keepdim=True, correction=0)
    normalised = (hidden - mean) / torch.sqrt(variance + eps)
    return (normalised * weight.float() + bias.float()).to(x.dtype)


class RmsNorm(Kernel):
    forward_bugs: ClassVar = {
        "eps_ten_times": "formula",
        "eps_after_root": "formula",
        "mean_over_n_minus_1": "formula",
        "one_plus_weight": "formula",
        "squares_skip_tail": "missing_term",
        "squares_summed_in_bfloat16": "low_precision",
        "rstd_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "dx_without_projection": "missing_term",
        "dx_projection_over_n_minus_1": "formula",
        "dx_projection_without_weight": "formula",
        "saved_rstd_in_float16": "low_precision",
        "dweight_partial_overwritten": "missing_term",
        "dweight_summed_in_bfloat16": "low_precision",
    }

    def forward(self, x, weight, eps):
        n = x.shape[-1]
        squares = x[:, : whole_tiles(n)] ** 2 if self.bug == "squares_skip_tail" else x * x
        total = row_sum(
            squares, torch.bfloat16 if self.bug == "squares_summed_in_bfloat16" else torch.float32
        )
        variance = total / (n - 1 if self.bug == "mean_over_n_minus_1" else n)
        if self.bug == "eps_after_root":
            rstd = 1 / (variance.sqrt() + eps)
        else:
            rstd = 1 / (variance + (10 * eps if self.bug == "eps_ten_times" else eps)).sqrt()
        self.saved = x, weight, self.narrowed("saved_rstd_in_float16", rstd)
        gain = 1 + weight if self.bug == "one_plus_weight" else weight
        return x * self.narrowed("rstd_in_bfloat16", rstd) * gain

    def backward(self, dy):
        x, weight, rstd = self.saved
        n = x.shape[-1] - (self.bug == "dx_projection_over_n_minus_1")
        x_hat, weighted = x * rstd, dy * weight
        projection = row_sum((dy if self.bug == "dx_projection_without_weight" else weighted) * x_hat) / n
        if self.bug == "dx_projection_added":
            projection = -projection
        dx = rstd * (weighted - self.unless("dx_without_projection", x_hat * projection))
        return {"x": dx, "weight": self.sum_rows(dy * x_hat, "dweight")}

    def sum_rows(self, terms, name):
        if self.bug == f"{name}_summed_in_bfloat16":
            return sequential_sum(terms, 0, torch.bfloat16)
        partials = column_partials(terms)
        if self.bug == f"{name}_partial_overwritten":
            return partials[-1]
        return sequential_sum(partials[:-1] if self.bug == f"{name}_skips_tail_rows" else partials, 0)


class AddRmsNorm(RmsNorm):
    forward_bugs: ClassVar = {
        "norm_without_residual": "missing_term",
        "eps_ten_times": "formula",
        "hidden_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "dx_without_residual_stream": "missing_term",
        "dx_projection_added": "formula",
        "dweight_skips_tail_rows": "missing_term",
    }

    def forward(self, x, residual, weight, eps):
        hidden = self.narrowed("hidden_in_bfloat16", x + residual)
        y = super().forward(x if self.bug == "norm_without_residual" else hidden, weight, eps)
        # The backward pass reads the sum that was stored.
        self.saved = self.stored(hidden), *self.saved[1:]
        return y, hidden

    def backward(self, dy, dhidden):
        gradients = super().backward(dy)
        dx = gradients["x"] + self.unless("dx_without_residual_stream", dhidden)
        return {"x": dx, "residual": dx, "weight": gradients["weight"]}


class LayerNorm(RmsNorm):
    forward_bugs: ClassVar = {
        "eps_tenth": "formula",
        "variance_over_n_minus_1": "formula",
        "variance_counts_padding": "extra_term",
        "bias_not_added": "missing_term",
        "mean_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "dx_without_mean": "missing_term",
        "dx_without_projection": "missing_term",
        "dweight_from_uncentred_x": "formula",
        "dbias_skips_tail_rows": "missing_term",
        "dbias_summed_in_bfloat16": "low_precision",
    }

    def forward(self, x, weight, bias, eps):
        n = x.shape[-1]
        mean = self.narrowed("mean_in_bfloat16", row_sum(x) / n)
        squares = row_sum((x - mean) ** 2)
        if self.bug == "variance_counts_padding":
            squares += -n % 64 * mean**2
        variance = squares / (n - 1 if self.bug == "variance_over_n_minus_1" else n)
        rstd = torch.rsqrt(variance + (eps / 10 if self.bug == "eps_tenth" else eps))
        self.saved = x, weight, mean, rstd
        return (x - mean) * rstd * weight + self.unless("bias_not_added", bias)

    def backward(self, dy):
        x, weight, mean, rstd = self.saved
        n = x.shape[-1]
        x_hat, weighted = (x - mean) * rstd, dy * weight
        projection = self.unless("dx_without_projection", x_hat * (row_sum(weighted * x_hat) / n))
        dx = rstd * (weighted - projection - self.unless("dx_without_mean", row_sum(weighted) / n))
        terms = dy * (x * rstd if self.bug == "dweight_from_uncentred_x" else x_hat)
        return {"x": dx, "weight": self.sum_rows(terms, "dweight"), "bias": self.sum_rows(dy, "dbias")}


def _rms_inputs(draw: Draw):
    rows, columns = draw.size(35, 90), draw.size(100, 400)
    x = draw.normal(rows, columns, scale=draw.scale(0.02, 2))
    return {"x": x, "weight": draw.normal(columns, scale=0.3, mean=1)}


def _add_inputs(draw: Draw):
    inputs = _rms_inputs(draw)
    scale = float(inputs["x"].std()) * draw.scale(0.5, 4)
    return inputs | {"residual": draw.normal(*inputs["x"].shape, scale=scale)}


def _layer_inputs(draw: Draw):
    inputs = _rms_inputs(draw)
    x = inputs["x"]
    means = draw.normal(len(x), 1, scale=float(x.std()) * draw.scale(0.2, 2))
    return inputs | {"x": x + means, "bias": draw.normal(x.shape[1], scale=0.2)}


_RMS, _LAYER = ("x", "weight"), ("x", "weight", "bias")
PROBLEMS = (
    Problem("llama_rms_norm", llama_rms_norm, _rms_inputs, RmsNorm, _RMS, {"eps": 1e-6}, "RmsNorm"),
    Problem("functional_rms_norm", functional_rms_norm, _rms_inputs, RmsNorm, _RMS, {"eps": 1e-5}, "RmsNorm"),
    Problem("add_rms_norm", add_rms_norm, _add_inputs, AddRmsNorm, (*_RMS, "residual"), {"eps": 1e-6}),
    Problem("functional_layer_norm", functional_layer_norm, _layer_inputs, LayerNorm, _LAYER, {"eps": 1e-5}),
    Problem(
        "written_layer_norm", written_layer_norm, _layer_inputs, LayerNorm, _LAYER, {"eps": 1e-5}, "LayerNorm"
    ),
)

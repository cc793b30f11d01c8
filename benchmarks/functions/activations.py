"""Gated activations, rotary embeddings and a two-layer perceptron."""

import math
from typing import ClassVar

import torch
from torch.nn import functional

from benchmarks.functions.kernel import Kernel, sequential_sum, tf32, tiled_matmul, whole_tiles
from benchmarks.functions.problem import Draw, Problem


def swiglu(gate, up):
    return functional.silu(gate) * up


def geglu(gate, up):
    return (functional.gelu(gate.float(), approximate="tanh") * up.float()).to(gate.dtype)


def rope(q, k, cos, sin):
    def rotate(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    return rotate(q), rotate(k)


def relu_mlp(x, w1, b1, w2):
    return functional.linear(functional.relu(functional.linear(x, w1, b1)), w2)


class SwiGlu(Kernel):
    forward_bugs: ClassVar = {
        "gate_and_up_swapped": "formula",
        "exp2_without_log2e": "formula",
        "sigmoid_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "dgate_without_sigmoid_slope": "missing_term",
        "dgate_one_plus_sigmoid": "formula",
        "dup_from_sigmoid": "formula",
        "saved_sigmoid_in_float16": "low_precision",
    }

    def forward(self, gate, up):
        if self.bug == "gate_and_up_swapped":
            gate, up = up, gate
        log2e = 1 if self.bug == "exp2_without_log2e" else math.log2(math.e)
        sigmoid = self.narrowed("sigmoid_in_bfloat16", 1 / (1 + torch.exp2(-gate * log2e)))
        self.saved = gate, up, self.narrowed("saved_sigmoid_in_float16", sigmoid)
        return gate * sigmoid * up

    def backward(self, dy):
        gate, up, sigmoid = self.saved
        silu = gate * sigmoid
        complement = 1 + sigmoid if self.bug == "dgate_one_plus_sigmoid" else 1 - sigmoid
        slope = sigmoid + self.unless("dgate_without_sigmoid_slope", silu * complement)
        return {"gate": dy * slope * up, "up": dy * (sigmoid if self.bug == "dup_from_sigmoid" else silu)}


class GeGlu(Kernel):
    forward_bugs: ClassVar = {
        "erf_for_tanh": "formula",
        "cubic_constant_mistyped": "formula",
        "cubic_term_dropped": "missing_term",
        "tanh_in_float16": "low_precision",
    }
    backward_bugs: ClassVar = {
        "dgate_cubic_slope_without_3": "formula",
        "dgate_without_tanh_slope": "missing_term",
        "dgate_without_half": "scaled",
    }

    def forward(self, gate, up):
        cubic = 0.04715 if self.bug == "cubic_constant_mistyped" else 0.044715
        inner = math.sqrt(2 / math.pi) * (gate + self.unless("cubic_term_dropped", cubic * gate**3))
        tanh = torch.erf(gate / math.sqrt(2)) if self.bug == "erf_for_tanh" else torch.tanh(inner)
        self.saved = gate, up, tanh
        return 0.5 * gate * (1 + self.narrowed("tanh_in_float16", tanh)) * up

    def backward(self, dy):
        gate, up, tanh = self.saved
        power = 1 if self.bug == "dgate_cubic_slope_without_3" else 3
        inner_slope = math.sqrt(2 / math.pi) * (1 + power * 0.044715 * gate * gate)
        slope = 1 + tanh + self.unless("dgate_without_tanh_slope", gate * (1 - tanh * tanh) * inner_slope)
        half = 1 if self.bug == "dgate_without_half" else 0.5
        return {"gate": dy * up * half * slope, "up": dy * 0.5 * gate * (1 + tanh)}


class Rope(Kernel):
    forward_bugs: ClassVar = {
        "rotates_backwards": "formula",
        "interleaved_pairs": "formula",
        "positions_off_by_one": "formula",
        "tables_in_bfloat16": "low_precision",
    }
    backward_bugs: ClassVar = {"backward_rotates_forwards": "formula", "dk_without_sine": "missing_term"}

    def rotate(self, x, cos, sin):
        if self.bug == "interleaved_pairs":
            even, odd = x[..., ::2], x[..., 1::2]
            return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    def forward(self, q, k, cos, sin):
        cos, sin = (self.narrowed("tables_in_bfloat16", table.chunk(2, -1)[0]) for table in (cos, sin))
        if self.bug == "positions_off_by_one":
            cos, sin = cos.roll(-1, 0), sin.roll(-1, 0)
        if self.bug == "rotates_backwards":
            sin = -sin
        self.saved = cos, sin
        return self.rotate(q, cos, sin), self.rotate(k, cos, sin)

    def backward(self, dq, dk):
        cos, sin = self.saved
        sin = sin if self.bug == "backward_rotates_forwards" else -sin
        return {
            "q": self.rotate(dq, cos, sin),
            "k": self.rotate(dk, cos, self.unless("dk_without_sine", sin)),
        }


class ReluMlp(Kernel):
    forward_bugs: ClassVar = {
        "bias_not_added": "missing_term",
        "relu_skipped": "formula",
        "product_skips_tail": "missing_term",
        "product_summed_in_bfloat16": "low_precision",
        "operands_in_tf32": "low_precision",
    }
    backward_bugs: ClassVar = {
        "relu_mask_skipped": "formula",
        "dbias_before_mask": "formula",
        "dbias_averaged": "scaled",
        "dw2_skips_tail_rows": "missing_term",
    }

    def forward(self, x, w1, b1, w2):
        if self.bug == "operands_in_tf32":
            x, w1, w2 = tf32(x), tf32(w1), tf32(w2)
        before = tiled_matmul(x, w1.T) + self.unless("bias_not_added", b1)
        hidden = self.stored(before if self.bug == "relu_skipped" else before.clamp(min=0))
        self.saved = x, w1, w2, hidden
        depth = whole_tiles(len(w1)) if self.bug == "product_skips_tail" else len(w1)
        accumulator = torch.bfloat16 if self.bug == "product_summed_in_bfloat16" else torch.float32
        return tiled_matmul(hidden[:, :depth], w2.T[:depth], accumulator)

    def backward(self, dy):
        x, w1, w2, hidden = self.saved
        dhidden = self.stored(tiled_matmul(dy, w2))
        masked = dhidden if self.bug == "relu_mask_skipped" else dhidden * (hidden > 0)
        dbias = sequential_sum(dhidden if self.bug == "dbias_before_mask" else masked, 0)
        rows = whole_tiles(len(x)) if self.bug == "dw2_skips_tail_rows" else len(x)
        return {
            "x": tiled_matmul(masked, w1),
            "w1": tiled_matmul(masked.T, x),
            "b1": dbias / len(x) if self.bug == "dbias_averaged" else dbias,
            "w2": tiled_matmul(dy[:rows].T, hidden[:rows]),
        }


def _glu_inputs(draw: Draw):
    shape = draw.size(35, 70), draw.size(100, 350)
    return {
        "gate": draw.normal(*shape, scale=draw.scale(0.5, 3)),
        "up": draw.normal(*shape, scale=draw.scale(0.2, 3)),
    }


def _rope_inputs(draw: Draw):
    length, width, scale = draw.size(35, 70), 2 * draw.size(12, 36), draw.scale(0.3, 3)
    frequencies = 10000 ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.outer(torch.arange(length), frequencies).repeat(1, 2)
    q, k = (draw.normal(heads, length, width, scale=scale) for heads in (4, 2))
    return {"q": q, "k": k, "cos": angles.cos(), "sin": angles.sin()}


def _mlp_inputs(draw: Draw):
    rows, width, hidden = draw.size(35, 70), draw.size(40, 90), draw.size(130, 260)
    return {
        "x": draw.normal(rows, width, scale=draw.scale(0.5, 2)),
        "w1": draw.normal(hidden, width, scale=width**-0.5),
        "b1": draw.normal(hidden, scale=0.1),
        "w2": draw.normal(width, hidden, scale=hidden**-0.5),
    }


PROBLEMS = (
    Problem("swiglu", swiglu, _glu_inputs, SwiGlu, ("gate", "up"), triton="SwiGlu"),
    Problem("geglu", geglu, _glu_inputs, GeGlu, ("gate", "up")),
    Problem("rope", rope, _rope_inputs, Rope, ("q", "k")),
    Problem("relu_mlp", relu_mlp, _mlp_inputs, ReluMlp, ("x", "w1", "b1", "w2")),
)

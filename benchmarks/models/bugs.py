"""The planted bugs. Each is a change to one module, which is the one that should be named."""

from dataclasses import dataclass

import torch
from torch import bfloat16, float16, float32
from torch.nn import functional

from benchmarks.models import faulty_code as code
from benchmarks.models.bug_size import bug_size
from benchmarks.models.edits import Edit, attention, attributes, forward, gradient_of, original, weights
from benchmarks.models.faulty_code import sdpa
from benchmarks.models.port import Form, Setup, Usage, Verdict, judge
from benchmarks.models.pretrained import converted

ROOT = "(model)"


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    size: float
    outcome: str


@dataclass(frozen=True)
class Bug:
    setup: Setup
    fault: str
    module: str
    edit: Edit

    @property
    def name(self) -> str:
        return f"{self.setup.name}/{self.fault}"

    def run(self, seed: int) -> Result:
        reference = self.setup.reference(cut=True)
        port = converted(reference, self.setup.dtype)
        inputs = self.setup.inputs(port, seed)
        path = "" if self.module == ROOT else self.module
        size = bug_size(port, inputs, path, self.edit, backward=self.setup.form == "backward")
        self.edit(port.get_submodule(path))
        verdict = judge(self.setup.form, port, inputs, reference)
        if verdict.status == "failed":
            return Result(verdict, size, "located" if verdict.module == self.module else "wrong module")
        return Result(verdict, size, "missed" if verdict.status == "passed" else verdict.status)


def _gpt2(dtype: torch.dtype, form: Form = "live", usage: Usage = "plain") -> Setup:
    return Setup("distilgpt2", dtype, form, usage)


def _minilm(dtype: torch.dtype, form: Form = "live", usage: Usage = "plain") -> Setup:
    return Setup("minilm", dtype, form, usage)


def _resnet(dtype: torch.dtype, form: Form = "live") -> Setup:
    return Setup("resnet18", dtype, form)


_L0, _L1 = "encoder.layer.0", "encoder.layer.1"
_ERF_GELU = forward(lambda m, x: functional.gelu(x))
_TANH_GELU = forward(lambda m, x: functional.gelu(x, approximate="tanh"))
_QUICK_GELU = forward(lambda m, x: x * torch.sigmoid(1.702 * x))
_UNBIASED = forward(code.norm_unbiased)
_SHORT_SUMS = forward(code.linear_16_bit_sum)
_SAME_PADDING = forward(code.conv_same_padding)
_NO_MASK = attention(lambda q, k, v, keep: sdpa(q, k, v))
_SEES_NEXT_TOKEN = attention(lambda q, k, v, keep: sdpa(q, k, v, torch.ones_like(keep).tril(1)))


_LEAVES = [
    Bug(_gpt2(float32), "eps-1e-6", "h.0.ln_1", attributes(eps=1e-6)),
    Bug(_gpt2(bfloat16), "eps-1e-6", "h.1.ln_2", attributes(eps=1e-6)),
    Bug(_gpt2(float32), "eps-outside-root", "h.1.ln_1", forward(code.norm_eps_outside_root)),
    Bug(_gpt2(float32), "erf-gelu", "h.0.mlp.act", _ERF_GELU),
    Bug(_gpt2(float16), "erf-gelu", "h.1.mlp.act", _ERF_GELU),
    Bug(_gpt2(bfloat16), "quick-gelu", "h.1.mlp.act", _QUICK_GELU),
    Bug(_gpt2(float16), "variance-n-1", "h.0.ln_2", _UNBIASED),
    Bug(_gpt2(float16), "squares-overflow", "ln_f", forward(code.norm_squares_in_16_bits)),
    Bug(_gpt2(bfloat16), "rms-norm", "h.0.ln_2", forward(code.norm_uncentred)),
    Bug(_gpt2(float16), "16-bit-sum", "h.0.mlp.c_proj", _SHORT_SUMS),
    Bug(
        _gpt2(bfloat16, usage="head"), "last-logit-unwritten", "lm_head", forward(code.last_column_unwritten)
    ),
    Bug(_minilm(float32), "eps-1e-5", "embeddings.LayerNorm", attributes(eps=1e-5)),
    Bug(_minilm(float16), "eps-1e-5", f"{_L1}.output.LayerNorm", attributes(eps=1e-5)),
    Bug(_minilm(float32), "tanh-gelu", f"{_L0}.intermediate.intermediate_act_fn", _TANH_GELU),
    Bug(_minilm(bfloat16), "tanh-gelu", f"{_L1}.intermediate.intermediate_act_fn", _TANH_GELU),
    Bug(_minilm(float32), "variance-n-1", f"{_L1}.attention.output.LayerNorm", _UNBIASED),
    Bug(_minilm(bfloat16), "variance-n-1", f"{_L0}.output.LayerNorm", _UNBIASED),
    Bug(_minilm(bfloat16), "16-bit-sum", f"{_L1}.output.dense", _SHORT_SUMS),
    Bug(_minilm(float16), "last-term-dropped", f"{_L0}.intermediate.dense", forward(code.linear_short_sum)),
    Bug(
        _minilm(float32),
        "inputs-in-float16",
        f"{_L1}.attention.self.value",
        forward(lambda m, x: original(m, x.half().float())),
    ),
    Bug(
        _minilm(bfloat16),
        "bias-dropped",
        f"{_L0}.attention.self.query",
        forward(lambda m, x: functional.linear(x, m.weight)),
    ),
    Bug(
        _minilm(float16),
        "dropout-left-on",
        f"{_L1}.output.dropout",
        forward(lambda m, x: functional.dropout(x, m.p)),
    ),
    Bug(_resnet(float32), "eps-1e-3", "layer2.0.bn1", attributes(eps=1e-3)),
    Bug(_resnet(bfloat16), "eps-1e-3", "layer3.1.bn2", attributes(eps=1e-3)),
    Bug(_resnet(float16), "same-padding", "conv1", _SAME_PADDING),
    Bug(_resnet(bfloat16), "reflect-padding", "layer1.1.conv2", attributes(padding_mode="reflect")),
    Bug(
        _resnet(float32),
        "pool-window-shifted",
        "maxpool",
        forward(lambda m, x: functional.max_pool2d(x, 3, 2, ceil_mode=True)),
    ),
    Bug(
        _resnet(float16),
        "batch-statistics",
        "layer2.1.bn1",
        forward(lambda m, x: functional.batch_norm(x, None, None, m.weight, m.bias, True, eps=m.eps)),
    ),
    Bug(_resnet(bfloat16), "relu6", "act1", forward(lambda m, x: functional.relu6(x))),
]

_BETWEEN_MODULES = [
    Bug(_gpt2(bfloat16), "scores-unscaled", "h.1.attn", attributes(scaling=1.0)),
    Bug(_gpt2(float16), "mask-off-by-one", "h.0.attn", _SEES_NEXT_TOKEN),
    Bug(
        _gpt2(bfloat16),
        "window-of-16",
        "h.1.attn",
        attention(lambda q, k, v, keep: sdpa(q, k, v, keep.triu(-15))),
    ),
    Bug(_gpt2(float32), "heads-untransposed", "h.1.attn", attention(code.heads_merged_untransposed)),
    Bug(_gpt2(bfloat16), "softmax-not-rescaled", "h.0.attn", attention(code.softmax_without_rescaling)),
    Bug(_gpt2(float16), "residual-after-norm", "h.1", forward(code.residual_after_norm)),
    Bug(_gpt2(bfloat16), "parallel-residual", "h.0", forward(code.parallel_residual)),
    Bug(_gpt2(float32), "residual-in-bfloat16", "h.1", forward(code.residual_in_bfloat16)),
    Bug(_gpt2(bfloat16), "positions-from-1", ROOT, forward(code.positions_from(1))),
    Bug(_minilm(bfloat16), "padding-unmasked", f"{_L1}.attention.self", _NO_MASK),
    Bug(
        _minilm(float16),
        "one-pad-unmasked",
        f"{_L0}.attention.self",
        attention(lambda q, k, v, keep: sdpa(q, k, v, keep | keep.roll(1, -1))),
    ),
    Bug(_minilm(float32), "mask-not-passed", _L1, forward(lambda m, x, *_, **_options: original(m, x))),
    Bug(_minilm(float16), "scale-of-31-channels", f"{_L1}.attention.self", attributes(scaling=31**-0.5)),
    Bug(
        _minilm(float16), "softmax-overflow", f"{_L0}.attention.self", attention(code.softmax_without_maximum)
    ),
    Bug(_minilm(bfloat16), "no-token-types", "embeddings", forward(code.no_token_types)),
    Bug(_minilm(float16), "positions-from-2", "embeddings", forward(code.positions_from(2))),
    Bug(
        _minilm(float32),
        "norm-before-residual",
        f"{_L0}.output",
        forward(lambda m, x, residual: m.LayerNorm(m.dropout(m.dense(x))) + residual),
    ),
    Bug(_minilm(bfloat16), "pools-last-token", "pooler", forward(lambda m, x: original(m, x[:, -1:]))),
    Bug(_minilm(float16, usage="sentences"), "mean-with-padding", ROOT, forward(code.mean_with_padding)),
    Bug(_resnet(bfloat16), "relu-before-shortcut", "layer3.1", forward(code.relu_before_shortcut)),
    Bug(_resnet(float16), "bgr-input", ROOT, forward(lambda m, x: original(m, x.flip(1)))),
]

_WEIGHTS = [
    Bug(_gpt2(bfloat16), "weight-transposed", "h.1.attn.c_proj", weights("weight", lambda w: w.T)),
    Bug(
        _gpt2(float16),
        "qkv-interleaved",
        "h.0.attn.c_attn",
        weights("weight", lambda w: w.unflatten(1, (3, 12, 64)).transpose(1, 2).flatten(1)),
    ),
    Bug(_gpt2(float32), "weight-through-float16", "h.1.mlp.c_fc", weights("weight", torch.Tensor.half)),
    Bug(
        _minilm(float16),
        "weight-through-bfloat16",
        f"{_L0}.output.dense",
        weights("weight", torch.Tensor.bfloat16),
    ),
    Bug(
        _minilm(bfloat16),
        "weight-through-int8",
        f"{_L1}.intermediate.dense",
        weights("weight", code.int8_round_trip),
    ),
    Bug(
        _minilm(float32),
        "bias-not-loaded",
        f"{_L1}.attention.output.dense",
        weights("bias", torch.zeros_like),
    ),
    Bug(_resnet(float16), "kernel-flipped", "layer2.1.conv1", weights("weight", lambda w: w.flip(2, 3))),
    Bug(
        _resnet(bfloat16),
        "mean-not-loaded",
        "layer4.0.downsample.1",
        weights("running_mean", torch.zeros_like),
    ),
]

_CACHES = [
    Bug(_gpt2(float16, usage="two-steps"), "positions-restart", "decoder", forward(code.positions_from(0))),
    Bug(
        _gpt2(bfloat16, usage="two-steps"),
        "mask-top-left",
        "decoder.h.1.attn",
        attention(lambda q, k, v, keep: sdpa(q, k, v, is_causal=True)),
    ),
    Bug(
        _gpt2(float32, usage="two-steps"),
        "keys-stored-in-float8",
        "decoder.h.0.attn",
        forward(code.keys_stored_in_float8),
    ),
    Bug(_gpt2(bfloat16, usage="cache"), "stale-last-value", "h.1.attn", attention(code.stale_last_value)),
]

_BACKWARD = [
    Bug(
        _minilm(float32, "backward"),
        "tanh-gelu-gradient",
        f"{_L1}.intermediate.intermediate_act_fn",
        gradient_of(lambda m, x: functional.gelu(x, approximate="tanh")),
    ),
    Bug(
        _minilm(bfloat16, "backward"),
        "variance-term-dropped",
        f"{_L0}.output.LayerNorm",
        gradient_of(code.norm_constant_variance),
    ),
    Bug(
        _minilm(float16, "backward"),
        "scatter-without-atomics",
        "embeddings.token_type_embeddings",
        forward(lambda m, ids: code.LookupWithoutAtomics.apply(m.weight, ids)),
    ),
    Bug(_resnet(float32, "backward"), "shortcut-detached", "layer2.1", forward(code.shortcut_detached)),
]

_DUMPS = [
    Bug(_gpt2(float32, "dumps"), "erf-gelu", "h.1.mlp.act", _ERF_GELU),
    Bug(_gpt2(bfloat16, "dumps-file"), "mask-off-by-one", "h.1.attn", _SEES_NEXT_TOKEN),
    Bug(_gpt2(float16, "dumps-blocks"), "parallel-residual", "h.1", forward(code.parallel_residual)),
    Bug(
        _minilm(float16, "dumps-file"),
        "weight-transposed",
        f"{_L1}.attention.self.key",
        weights("weight", lambda w: w.T),
    ),
    Bug(_resnet(float16, "dumps"), "relu-before-shortcut", "layer1.1", forward(code.relu_before_shortcut)),
    Bug(_minilm(float32, "onnx"), "eps-1e-5", f"{_L0}.attention.output.LayerNorm", attributes(eps=1e-5)),
    Bug(_resnet(float32, "onnx"), "same-padding", "layer3.0.conv1", _SAME_PADDING),
]

_COMPILED = [
    Bug(_gpt2(bfloat16, "compiled"), "scale-of-hidden-size", "h.1.attn", attributes(scaling=768**-0.5)),
    Bug(
        _minilm(float32, "compiled-warm"), "tanh-gelu", f"{_L1}.intermediate.intermediate_act_fn", _TANH_GELU
    ),
    Bug(_resnet(float32, "compiled"), "eps-1e-3", "layer1.0.bn2", attributes(eps=1e-3)),
]


BUGS = [*_LEAVES, *_BETWEEN_MODULES, *_WEIGHTS, *_CACHES, *_BACKWARD, *_DUMPS, *_COMPILED]

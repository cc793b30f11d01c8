"""The planted bugs that take more than a line. `m` is the module whose code they replace."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.edits import original

sdpa = functional.scaled_dot_product_attention


def _affine(m: nn.Module, normalised: Tensor, dtype: torch.dtype) -> Tensor:
    return (normalised * m.weight + m.bias).to(dtype)


def _centred(x: Tensor) -> Tensor:
    return x.float() - x.float().mean(-1, keepdim=True)


def norm_unbiased(m: nn.Module, x: Tensor) -> Tensor:
    return _affine(m, _centred(x) * (x.float().var(-1, keepdim=True) + m.eps).rsqrt(), x.dtype)


def norm_eps_outside_root(m: nn.Module, x: Tensor) -> Tensor:
    return _affine(m, _centred(x) / (x.float().std(-1, correction=0, keepdim=True) + m.eps), x.dtype)


def norm_uncentred(m: nn.Module, x: Tensor) -> Tensor:
    return _affine(m, functional.rms_norm(x.float(), m.normalized_shape, eps=m.eps), x.dtype)


def norm_squares_in_16_bits(m: nn.Module, x: Tensor) -> Tensor:
    variance = _centred(x).to(x.dtype).square().float().mean(-1, keepdim=True)
    return _affine(m, _centred(x) * (variance + m.eps).rsqrt(), x.dtype)


def norm_constant_variance(m: nn.Module, x: Tensor) -> Tensor:
    variance = x.detach().float().var(-1, correction=0, keepdim=True)
    return _affine(m, _centred(x) * (variance + m.eps).rsqrt(), x.dtype)


def linear_16_bit_sum(m: nn.Module, x: Tensor) -> Tensor:
    """The running sum is rounded after every 8 terms."""
    weight = m.weight.T if isinstance(m, nn.Linear) else m.weight
    total = m.bias
    for left, right in zip(x.split(8, -1), weight.split(8), strict=True):
        total = (total + left.float() @ right.float()).to(x.dtype)
    return total


def linear_short_sum(m: nn.Module, x: Tensor) -> Tensor:
    return functional.linear(x[..., :-1], m.weight[:, :-1], m.bias)


def last_column_unwritten(m: nn.Module, x: Tensor) -> Tensor:
    """50,257 is one more than a multiple of 16."""
    return functional.pad(original(m, x)[..., :-1], (0, 1))


def conv_same_padding(m: nn.Module, x: Tensor) -> Tensor:
    """TensorFlow's SAME, which at stride 2 pads less before than after."""
    pad = m.padding[0]
    return functional.conv2d(functional.pad(x, (pad - 1, pad) * 2), m.weight, m.bias, m.stride)


def int8_round_trip(weight: Tensor) -> Tensor:
    step = weight.float().abs().amax(-1, keepdim=True) / 127
    return (weight / step).round() * step


def softmax_without_maximum(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    powers = (q @ k.mT * q.shape[-1] ** -0.5).exp().masked_fill(~keep, 0)
    return powers / powers.sum(-1, keepdim=True) @ v


def softmax_without_rescaling(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    """An online softmax whose first 16 keys are not rescaled when the maximum rises."""
    scores = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).masked_fill(~keep, -torch.inf)
    early = scores[..., :16] - scores[..., :16].amax(-1, keepdim=True)
    late = scores[..., 16:] - scores.amax(-1, keepdim=True)
    return (torch.cat([early, late], -1).softmax(-1) @ v.float()).to(q.dtype)


def heads_merged_untransposed(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    batch, heads, tokens, width = q.shape
    return sdpa(q, k, v, keep).reshape(batch, tokens, heads, width).transpose(1, 2)


def stale_last_value(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    """The newest entry of the cache is read as zeros."""
    past = k.shape[2] - q.shape[2]
    return sdpa(q, k, v * (torch.arange(k.shape[2]) != past - 1)[:, None], keep)


def _cache_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(x for x in (*args, *kwargs.values()) if hasattr(x, "get_seq_length"))


def keys_stored_in_float8(m: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The call's own output is right."""
    output = original(m, *args, **kwargs)
    layer = _cache_of(args, kwargs).layers[m.layer_idx]
    layer.keys = layer.keys.to(torch.float8_e4m3fn).to(layer.keys.dtype)
    return output


def positions_from(start: int) -> Any:
    def code(m: nn.Module, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs["position_ids"] = torch.arange(input_ids.shape[1])[None] + start
        return original(m, input_ids, *args, **kwargs)

    return code


def residual_after_norm(m: nn.Module, x: Tensor, past: Any, mask: Any, *_: Any, **_options: Any) -> Tensor:
    normed = m.ln_1(x)
    x = normed + m.attn(normed, past, mask)[0]
    return x + m.mlp(m.ln_2(x))


def parallel_residual(m: nn.Module, x: Tensor, past: Any, mask: Any, *_: Any, **_options: Any) -> Tensor:
    return x + m.attn(m.ln_1(x), past, mask)[0] + m.mlp(m.ln_2(x))


def residual_in_bfloat16(m: nn.Module, x: Tensor, past: Any, mask: Any, *_: Any, **_options: Any) -> Tensor:
    x = (x + m.attn(m.ln_1(x), past, mask)[0]).bfloat16().to(x.dtype)
    return x + m.mlp(m.ln_2(x))


def no_token_types(m: nn.Module, input_ids: Tensor, **_: Any) -> Tensor:
    positions = m.position_embeddings(m.position_ids[:, : input_ids.shape[1]])
    return m.dropout(m.LayerNorm(m.word_embeddings(input_ids) + positions))


def mean_with_padding(
    m: nn.Module, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
) -> Tensor:
    return functional.normalize(m.bert(input_ids, attention_mask, token_type_ids)[0].mean(1))


def _branch(m: nn.Module, x: Tensor) -> Tensor:
    return m.bn2(m.conv2(m.aa(m.act1(m.drop_block(m.bn1(m.conv1(x)))))))


def relu_before_shortcut(m: nn.Module, x: Tensor) -> Tensor:
    return m.act2(_branch(m, x)) + x


def shortcut_detached(m: nn.Module, x: Tensor) -> Tensor:
    return m.act2(_branch(m, x) + x.detach())


class LookupWithoutAtomics(torch.autograd.Function):
    """Of the gradients of a repeated index, one overwrites the others."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(table, indices)
        return table[indices]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        table, indices = ctx.saved_tensors
        return torch.zeros_like(table).index_put((indices,), gradient), None

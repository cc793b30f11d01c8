"""Which kind of step each ATen op is.

An op that is not listed here is broken up by PyTorch's own decomposition, or else is one opaque step.
`REWRITES` has decompositions of our own, for ops whose real kernels round where PyTorch's formula does not.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tracing.steps import CpuRounding, Kind, Step

aten = torch.ops.aten

KINDS = {
    name: kind
    for kind, names in {
        Kind.ARITHMETIC: "add sub mul div",
        Kind.FUNCTION: """
            exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal pow sin cos tan sinh cosh tanh asin acos
            atan atan2 asinh acosh atanh erf erfc sigmoid hypot fmod remainder angle
        """,
        Kind.SUM: "sum mean",
        Kind.MATMUL: "mm bmm",
        Kind.LINEAR: """
            convolution convolution_backward _trilinear col2im unfold_backward avg_pool2d avg_pool3d
            avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d _adaptive_avg_pool3d
            _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
        """,
        Kind.SCAN: "cumsum",
        Kind.SCATTER: """
            scatter_add index_add embedding_dense_backward max_pool2d_with_indices_backward
            max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
            reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
            replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
            upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        """,
        Kind.THRESHOLD: """
            eq ne lt le gt ge floor ceil trunc round sign signbit floor_divide bucketize searchsorted histc
        """,
        Kind.KINK: "relu maximum minimum fmax fmin clamp clamp_min clamp_max hardtanh",
        Kind.ORDER: """
            argmax argmin max min topk sort kthvalue median nanmedian mode cummax cummin
            max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
        """,
        Kind.CAST: "_to_copy full full_like new_full scalar_tensor fill arange",
        Kind.MOVE: """
            clone cat stack index _unsafe_index index_select gather scatter index_put _index_put_impl
            _unsafe_index_put index_copy index_fill masked_fill masked_select masked_scatter take put where
            tril triu flip roll repeat repeat_interleave constant_pad_nd reflection_pad1d reflection_pad2d
            reflection_pad3d replication_pad1d replication_pad2d replication_pad3d embedding im2col
            slice_scatter select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward
            diag_embed pixel_shuffle pixel_unshuffle upsample_nearest1d upsample_nearest2d upsample_nearest3d
            _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d max_unpool2d
            max_unpool3d neg abs copysign amax amin aminmax complex _conj_physical nonzero nonzero_static any
            all isnan isinf isposinf isneginf isin logical_and logical_or logical_not logical_xor equal
            _local_scalar_dense _unique2 unique_dim unique_consecutive zeros ones eye zero zeros_like
            ones_like new_zeros new_ones empty empty_like empty_strided empty_permuted new_empty
            new_empty_strided _assert_async _assert_tensor_metadata _linalg_check_errors is_same_size
        """,
    }.items()
    for name in names.split()
}

# Ops for which there is no one right answer to compare with.
NOT_UNIQUE = {
    "linalg_eig": "the order of its eigenvalues is arbitrary",
    "_linalg_eigvals": "the order of its eigenvalues is arbitrary",
    "nextafter": "its result depends on the dtype",
}
# PyTorch's CPU kernels for these round some of their inner steps to the input's dtype.
_NARROW_ON_CPU = """
    native_batch_norm _native_batch_norm_legit _batch_norm_with_update native_batch_norm_backward
    native_group_norm_backward linalg_cross logit grid_sampler_2d grid_sampler_3d
"""
# And those for these keep their sums in it.
_NARROW_SUMS_ON_CPU = """
    col2im unfold_backward _adaptive_avg_pool3d avg_pool2d_backward avg_pool3d_backward
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
"""


def cpu_rounding(name: str, args: Sequence[Any], step: Step, within: Collection[str]) -> CpuRounding | None:
    """How PyTorch's CPU kernel for the op `name` rounds this one of its steps, if more than the step says.

    `within` names all the ops that the step is a part of.
    """
    if not args or not isinstance(args[0], Tensor) or args[0].dtype not in (torch.float16, torch.bfloat16):
        return None
    dtype = DTYPES[str(args[0].dtype).removeprefix("torch.")]
    if name in _NARROW_ON_CPU.split() or (name == "_log_softmax" and step.name in ("sum", "log")):
        return CpuRounding(dtype, parts=1)
    if (name == "native_layer_norm_backward" and 0 in step.axes) or name in _NARROW_SUMS_ON_CPU.split():
        return CpuRounding(dtype, parts=math.inf)
    if name.endswith("flash_attention_for_cpu_backward") and "einsum" in within and step.kind is Kind.MATMUL:
        # It adds one part of each gradient for each tile of queries, which has 32 rows or more.
        queries = args[1].shape[-2]
        return CpuRounding(dtype, math.ceil(queries / (32 if queries < 192 else 64)) + 1)
    # These add one part for each tap of the filter, or for each image.
    if name == "convolution_backward":
        return CpuRounding(dtype, max(math.prod(args[2].shape[2:]), args[0].shape[0]))
    if name == "convolution" and args[6] and step.kind is Kind.LINEAR:
        return CpuRounding(dtype, math.prod(args[1].shape[2:]))
    return None


def window_size(name: str, args: Sequence[Any]) -> int:
    """The most terms in one result of an average pooling, or of its gradient."""
    rank = int(name.removesuffix("_backward")[-2])
    if "adaptive" in name:
        sizes = args[0].shape[-rank:], args[1].shape[-rank:] if name.endswith("backward") else args[1]
        return math.prod(max(pair) // max(min(pair), 1) + 1 for pair in zip(*sizes, strict=True))
    window = args[2 if name.endswith("backward") else 1]
    return int(math.prod(window) ** (rank // len(window)))


def with_arbitrary_signs(name: str, results: Any) -> Any:
    """Gives a factorisation's vectors signs that change with any noise, since either sign is right."""
    if name not in ("_linalg_svd", "_linalg_eigh") or not results[0 if name == "_linalg_svd" else 1].numel():
        return results
    values, vectors = (results[1], results[0]) if name == "_linalg_svd" else results
    signs = 1 - 2 * (values.view(torch.int64) >> 8 & 1)
    vectors[..., : signs.shape[-1]] *= signs[..., None, :]
    if name == "_linalg_svd":
        results[2][..., : signs.shape[-1], :] *= signs[..., None]
    return results


def _wide(tensor: Tensor) -> Tensor:
    """In the dtype in which PyTorch's kernels compute."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _times(tensor: Any, factor: Any) -> Any:
    return tensor if factor == 1 else (_wide(tensor) if isinstance(tensor, Tensor) else tensor) * factor


def _with_alpha(op: Callable[..., Tensor]) -> Callable[..., Any]:
    def scaled(a: Tensor, b: Any, alpha: Any = 1) -> Any:
        dtype = torch.result_type(a, b)
        is_plain = alpha == 1 or not (dtype.is_floating_point or dtype.is_complex)
        return NotImplemented if is_plain else op(a, _times(b, alpha)).to(dtype)

    return scaled


def _div(a: Tensor, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None or not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    return (a / b).floor() if rounding_mode == "floor" else (a / b).trunc()


def _pow(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or exponent not in (1, 2) or not x.is_floating_point():
        return NotImplemented
    return x * x if exponent == 2 else x.clone()


def _product_plus(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """The product may be rounded to the output's dtype before the other term is added, as `x @ w + b` is."""

    def fused(term: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
        result = _times(product(a, b), alpha)
        return (result + _times(term, beta) if beta else result).to(a.dtype)

    return fused


def _matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector[:, None])[:, 0]


def _grouped_product(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Any:
    """A product for each group, as in a mixture of experts. `offs` has the groups' ends in a 2-D operand."""
    if bias is not None:
        return NotImplemented
    if offs is None:
        return torch.bmm(a, b).to(out_dtype or a.dtype)
    spans = [slice(*pair) for pair in pairwise([0, *offs.tolist()])]
    if a.ndim == b.ndim:
        result = torch.stack([a[:, span] @ b[span] for span in spans])
    elif a.ndim == 2:
        rest = a.new_zeros(len(a) - spans[-1].stop, b.shape[-1])
        result = torch.cat([*(a[span] @ x for span, x in zip(spans, b, strict=True)), rest])
    else:
        rest = a.new_zeros(a.shape[1], b.shape[-1] - spans[-1].stop)
        result = torch.cat([*(x @ b[:, span] for span, x in zip(spans, a, strict=True)), rest], 1)
    return result.to(out_dtype or a.dtype)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if bias is None:
        return NotImplemented
    result = aten.convolution(x, weight, None, *options)
    return result + bias.reshape(-1, *[1] * (weight.ndim - 2))


def _var_mean(
    x: Tensor, dim: Sequence[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = list(dim or range(x.ndim))
    mean = _wide(x).mean(axes, keepdim=True)
    centred = _wide(x) - mean
    squares = (centred * centred.conj()).real if x.is_complex() else centred * centred
    count = math.prod(x.shape[axis] for axis in axes) if x.ndim else 1
    variance = squares.sum(axes, keepdim) / max(count - (1 if correction is None else correction), 0)
    return variance.to(x.real.dtype if x.is_complex() else x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _softmax_backward(upstream: Tensor, weights: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    upstream, weights = _wide(upstream), _wide(weights)
    return (weights * (upstream - (upstream * weights).sum(dim, keepdim=True))).to(dtype)


def _scores(q: Tensor, k: Tensor, is_causal: bool, mask: Tensor | None, scale: float) -> Tensor:
    scores = _wide(q) @ _per_query_head(k, q).mT * scale
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(0), -math.inf)
    return scores if mask is None else scores + mask


def _per_query_head(tensor: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // tensor.shape[1]
    return _wide(tensor if group == 1 else tensor.repeat_interleave(group, 1))


def _flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights meet v before their division. A query that sees no key gives zeros."""
    scores = _scores(q, k, is_causal, attn_mask, q.shape[-1] ** -0.5 if scale is None else scale)
    largest = scores.amax(-1, keepdim=True)
    blind = largest.isneginf()
    largest = largest.masked_fill(blind, 0)
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    return (weights @ _per_query_head(v, q) / total).to(q.dtype), (largest + total.log())[..., 0]


def _flash_attention_backward(
    upstream: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """The weights are computed again, and each row's term comes from the stored, rounded output."""
    scale, upstream = q.shape[-1] ** -0.5 if scale is None else scale, _wide(upstream)
    weights = (_scores(q, k, is_causal, attn_mask, scale) - logsumexp[..., None]).exp()
    row_term = (upstream * _wide(out)).sum(-1, keepdim=True)
    of_scores = weights * (upstream @ _per_query_head(v, q).mT - row_term)
    of_q = torch.einsum("bhqk,bhkd->bhqd", of_scores, _per_query_head(k, q)) * scale
    of_k = torch.einsum("bhqk,bhqd->bhkd", of_scores, _wide(q)) * scale
    of_v = torch.einsum("bhqk,bhqd->bhkd", weights, upstream)
    if q.shape[1] != k.shape[1]:
        # Kernels store one gradient for each query head, and add those of a group afterwards.
        of_k, of_v = (x.to(k.dtype).unflatten(1, (k.shape[1], -1)).sum(2) for x in (of_k, of_v))
    return of_q.to(q.dtype), of_k.to(k.dtype), of_v.to(v.dtype)


# Each returns NotImplemented for a call that is to stay one step.
REWRITES: dict[str, Callable[..., Any]] = {
    "add": _with_alpha(torch.add),
    "sub": _with_alpha(torch.sub),
    "rsub": lambda a, b, alpha=1: aten.sub.Tensor(b, a, alpha=alpha),
    "div": _div,
    "pow": _pow,
    "mv": _matrix_vector,
    "dot": lambda a, b: _matrix_vector(a[None], b)[0],
    "addmm": _product_plus(torch.mm),
    "addmv": _product_plus(_matrix_vector),
    "baddbmm": _product_plus(torch.bmm),
    "addbmm": _product_plus(lambda a, b: torch.bmm(a, b).sum(0)),
    "_grouped_mm": _grouped_product,
    "convolution": _convolution,
    "var_mean": _var_mean,
    "var": lambda *args, **options: _var_mean(*args, **options)[0],
    "_conj": aten._conj_physical,
    "_efficientzerotensor": torch.zeros,
    "_neg_view": torch.neg,
    "_softmax_backward_data": _softmax_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _flash_attention_backward,
}

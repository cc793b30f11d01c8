"""Built-in ops as PyTorch functions, for the backward passes that only autograd can derive."""

from collections.abc import Callable
from typing import Any

from ulpwatch.errors import InputError
from ulpwatch.ops.activations import QUICK_SLOPE
from ulpwatch.ops.base import Op

_SAME_NAME = "exp expm1 log sqrt sin cos tanh erf abs neg reciprocal rsqrt relu sigmoid"
_IN_FUNCTIONAL = "silu hardsigmoid hardswish elu softplus"


def torch_form(op: Op) -> Callable[..., Any]:
    """A function of the op's inputs by name. It ignores other keywords, since `op` holds the params."""
    import torch
    from torch.nn import functional

    p: Any = op

    def attention(q: Any, k: Any, v: Any) -> Any:
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool) if p.causal else None
        diagonal = k.shape[-2] - q.shape[-2] if p.align == "bottom_right" else 0
        # Four axes take the path of the fused algorithm.
        heads = [x.reshape(-1, *(1, *x.shape)[-3:]) for x in (q, k, v)]
        options = {"attn_mask": None if mask is None else mask.tril(diagonal), "scale": p.scale}
        out = functional.scaled_dot_product_attention(*heads, **options, enable_gqa=True)
        return out.reshape(*q.shape[:-1], v.shape[-1])

    def rms_norm(x: Any, weight: Any = None) -> Any:
        normalised = functional.rms_norm(x, x.shape[-1:], eps=p.eps)
        return normalised if weight is None else normalised * weight

    def conv2d(x: Any, weight: Any, bias: Any = None) -> Any:
        padded = functional.pad(x.permute(0, 3, 1, 2), [*p.pad[2:], *p.pad[:2]])
        out = functional.conv2d(padded, weight.permute(0, 3, 1, 2), None, p.stride, 0, p.dilation)
        return out.permute(0, 2, 3, 1) + (0 if bias is None else bias)

    gates = {
        "reglu": torch.relu,
        "swiglu": functional.silu,
        "geglu": lambda x: functional.gelu(x, approximate="tanh"),
        "geglu_erf": functional.gelu,
        "geglu_quick": lambda x: x * torch.sigmoid(QUICK_SLOPE * x),
    }

    def glu(a: Any, b: Any) -> Any:
        if p.variant in gates:
            return gates[p.variant](a) * b
        gate = a.clamp(max=p.limit)
        return gate * torch.sigmoid(p.alpha * gate) * (b.clamp(-p.limit, p.limit) + 1)

    forms: dict[str, Callable[..., Any]] = {
        **{name: lambda x: getattr(torch, op.name)(x) for name in _SAME_NAME.split()},
        **{name: lambda x: getattr(functional, op.name)(x) for name in _IN_FUNCTIONAL.split()},
        "matmul": lambda a, b: a @ b,
        "add": lambda a, b: a + b,
        "mul": lambda a, b: a * b,
        "sqr": lambda x: x * x,
        "clamp": lambda x: x.clamp(p.min, p.max),
        "gelu": lambda x: functional.gelu(x, approximate=p.approximate),
        "gelu_quick": gates["geglu_quick"],
        "glu": glu,
        "sum": lambda x: x.sum(p.axis),
        "prod": lambda x: x.prod(p.axis),
        "sum_rows": lambda x: x.sum(-1, keepdim=True),
        "mean": lambda x: x.mean(-1, keepdim=True),
        "softmax": lambda x: x.softmax(p.axis),
        "rms_norm": rms_norm,
        "layer_norm": lambda x, weight=None, bias=None: functional.layer_norm(
            x, x.shape[-1:], weight, bias, p.eps
        ),
        "attention": attention,
        "conv2d": conv2d,
    }
    if op.name not in forms:
        raise InputError(
            f"{op.name} has no built-in gradient; give a PyTorch function as the reference", "backward"
        )
    known = op.inputs + op.optional_inputs
    return lambda **given: forms[op.name](**{name: x for name, x in given.items() if name in known})

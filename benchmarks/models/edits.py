"""Ways to change one module of a port in place."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Edit = Callable[[nn.Module], None]


def attributes(**values: Any) -> Edit:
    def edit(module: nn.Module) -> None:
        for name, value in values.items():
            # A misspelt name would plant nothing.
            getattr(module, name)
            setattr(module, name, value)

    return edit


def weights(name: str, change: Callable[[Tensor], Tensor]) -> Edit:
    def edit(module: nn.Module) -> None:
        tensor = getattr(module, name).data
        tensor.copy_(change(tensor.clone()))

    return edit


def forward(code: Callable[..., Any]) -> Edit:
    """`code` takes the module and its arguments. The class keeps its name, which so gives nothing away."""

    def edit(module: nn.Module) -> None:
        module.__class__ = type(type(module).__name__, (type(module),), {"forward": code})

    return edit


def original(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Runs the code that `forward` replaced."""
    return type(module).__base__.forward(module, *args, **kwargs)


def gradient_of(code: Callable[..., Tensor]) -> Edit:
    """The module's output stays as it is, and its gradients become those of `code`."""

    def spliced(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        other = code(module, *args, **kwargs)
        with torch.no_grad():
            right = original(module, *args, **kwargs)
        return right + (other - other.detach())

    return forward(spliced)


def attention(code: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> Edit:
    """`code` takes queries, keys and values as [batch, head, token, channel], and which keys to keep."""

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, **_: Any) -> Any:
        if keep is None:
            keep = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
            keep = keep.tril(k.shape[2] - q.shape[2]) if module.is_causal else keep
        return code(q, k, v, keep).transpose(1, 2).contiguous(), None

    def edit(module: nn.Module) -> None:
        name = f"planted_{id(attend)}"
        transformers.AttentionInterface.register(name, attend)
        module.config = copy.deepcopy(module.config)
        module.config._attn_implementation = name

    return edit

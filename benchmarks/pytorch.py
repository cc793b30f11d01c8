"""PyTorch's CPU kernels: correct outputs in the working dtype, and a reference in float64."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from benchmarks.problems import DTYPES, Array, Problem

_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "matmul": lambda a, b: a @ b,
    "sum": lambda x: x.sum(-1),
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps),
    "layer_norm": lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps),
    "gelu": lambda x, approximate: functional.gelu(x, approximate=approximate),
    "exp": lambda x: x.exp(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    # The batch axis selects the fused kernel.
    "attention": lambda q, k, v, causal: functional.scaled_dot_product_attention(
        q[None], k[None], v[None], is_causal=causal
    )[0],
    "pad_reflect_1d": lambda x, left, right: functional.pad(x, (left, right), mode="reflect"),
}


def to_tensor(values: Array, dtype: str) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float64)).to(getattr(torch, dtype))


def _run(problem: Problem, dtype: str) -> Array:
    inputs = {name: to_tensor(values, dtype) for name, values in problem.inputs.items()}
    return _KERNELS[problem.op](**inputs, **problem.params).double().numpy()


def run_torch(problem: Problem) -> Array:
    return _run(problem, problem.dtype).astype(DTYPES[problem.dtype])


def reference(problem: Problem) -> Array:
    return _run(problem, "float64")

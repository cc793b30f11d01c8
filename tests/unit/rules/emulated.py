"""Correct kernels in float32, in several orders of summation, and inputs that are hard on them."""

import numpy as np

from ulpwatch.tensors.dtypes import format_of, widen
from ulpwatch.tensors.rounding import spacing

F = np.float32


def sequential(terms):
    return np.cumsum(terms, -1, dtype=F)[..., -1]


def _split(terms, size):
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % size)]
    return np.pad(terms, padding).reshape(*terms.shape[:-1], -1, size)


ORDERS = {
    "sequential": sequential,
    "backward": lambda terms: sequential(terms[..., ::-1]),
    "two lanes": lambda terms: sequential(sequential(_split(terms, 2).mT)),
    "eight lanes": lambda terms: sequential(sequential(_split(terms, 8).mT)),
    "blocked": lambda terms: sequential(sequential(_split(terms, 64))),
    "pairwise": lambda terms: np.ascontiguousarray(terms).sum(-1, dtype=F),
}


def _places(shape):
    return np.broadcast_to(np.arange(shape[-1]), shape)


# Each varies along the last axis.
DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.05, 2)),
    "constant rows": lambda rng, shape: np.ones(shape) * rng.uniform(-2, 2, (*shape[:-1], 1)),
    "nearly constant": lambda rng, shape: rng.uniform(0.1, 2) * (1 + 1e-5 * rng.standard_normal(shape)),
    "offset": lambda rng, shape: 10 + rng.standard_normal(shape) / 10,
    "two values": lambda rng, shape: rng.choice([0.3, -0.7], shape),
    "quantised": lambda rng, shape: rng.integers(0, 64, shape) * 0.0137,
    "lognormal": lambda rng, shape: rng.lognormal(0, 3, shape) / 1000,
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape).clip(-1e4, 1e4) / 100,
    "spike": lambda rng, shape: np.where(_places(shape) == 0, 30, rng.random(shape) / 1000),
    "sorted": lambda rng, shape: np.sort(rng.standard_normal(shape)),
    "ramp": lambda rng, shape: _places(shape) * rng.uniform(0.5, 4) / shape[-1],
    "alternating": lambda rng, shape: (-1.0) ** _places(shape) * (1 + rng.random(shape)),
    "sparse": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.03),
    "equal rows": lambda rng, shape: np.ones(shape) * rng.random(shape[-1]),
    "similar rows": lambda rng, shape: rng.random(shape[-1]) + 1e-7 * rng.standard_normal(shape),
}


def matmul(total, a, b):
    return total(a.astype(F)[:, None, :] * b.astype(F).T)


def softmax(total, x):
    weights = np.exp(x.astype(F) - x.astype(F).max(-1, keepdims=True))
    return weights / total(weights)[..., None]


def _normalised(total, values, eps):
    return values * (1 / np.sqrt(total(values * values)[..., None] / F(values.shape[-1]) + F(eps)))


def rms_norm(total, x, weight):
    return _normalised(total, x.astype(F), 1e-6).astype(x.dtype).astype(F) * weight.astype(F)


def layer_norm(total, x, weight):
    centred = x.astype(F) - total(x.astype(F))[..., None] / F(x.shape[-1])
    return _normalised(total, centred, 1e-5).astype(x.dtype).astype(F) * weight.astype(F)


def attention(total, q, k, v):
    weights = softmax(total, matmul(total, q, k.T) * F(q.shape[-1] ** -0.5))
    return matmul(total, weights.astype(v.dtype), v)


KERNELS = {
    "sum": lambda total, x: total(x.astype(F)),
    "matmul": matmul,
    "softmax": softmax,
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "attention": attention,
}


def inputs_for(op, data, length, dtype, rng, rows=8):
    def draw(*shape, data=data):
        return DATA[data](rng, shape).astype(dtype)

    if op == "matmul":
        return {"a": draw(rows, length), "b": draw(8, length).T}
    if op == "attention":
        return {"q": draw(rows, 16), "k": draw(length, 16), "v": draw(16, length).T}
    weight = {"weight": draw(length, data="normal")} if op.endswith("norm") else {}
    return {"x": draw(rows, length), **weight}


def truncated(values, dtype):
    step = spacing(widen(values), format_of(np.dtype(dtype)))
    return (np.trunc(values / step) * step).astype(dtype)

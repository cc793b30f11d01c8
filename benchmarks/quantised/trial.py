"""A trial is one problem, with the correct and the faulty kernels that compute it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from benchmarks.problems import DTYPES, Array, Random, Shape

DATA = ("normal", "positive", "outliers")

# A tensor, or a quantiser's tensors by name.
Output = Any


@dataclass(frozen=True)
class Kernel:
    """`precision` is what the kernel's author declares. Only a faulty kernel has a `cause`."""

    run: Callable[[], Output]
    cause: str | None = None
    precision: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """`expected` and `numbers` are for the other tools' rules, which compare two float tensors."""

    op: str
    inputs: Mapping[str, Any]
    params: Mapping[str, Any]
    kernels: Mapping[str, Kernel]
    expected: Array
    numbers: Callable[[Output], Array] = np.asarray


def draw(rng: Random, data: str, shape: Shape, scale: float = 1) -> Array:
    """A float32 matrix. Its outliers are whole columns, as in a language model's activations."""
    values = rng.uniform(0, 1, shape) if data == "positive" else rng.normal(size=shape)
    if data == "outliers":
        values = rng.standard_t(4, shape) * np.where(rng.random(shape[-1]) < 0.01, 30, 1)
    return (values * scale).astype(np.float32)


def stored(values: Array | torch.Tensor, dtype: str) -> Array:
    """Rounded to nearest."""
    wide = values.float().numpy() if isinstance(values, torch.Tensor) else values
    return np.asarray(wide.astype(DTYPES[dtype]))


def truncated(values: Array, dtype: str) -> Array:
    nearest = stored(values, dtype)
    too_far = np.abs(nearest.astype(np.float32)) > np.abs(values)
    return np.where(too_far, np.nextafter(nearest, np.zeros_like(nearest)), nearest)


def padded(values: Array, block: Shape) -> Array:
    """With zeros up to whole blocks, which the oracles need."""
    return np.pad(values, [(0, -size % step) for size, step in zip(values.shape, block, strict=True)])


def spread(by_block: Array, block: Shape, shape: Shape) -> Array:
    """Each block's value at each of its elements."""
    return by_block.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]

"""What a problem consists of, and how its inputs are drawn."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from benchmarks.functions.kernel import Kernel


class Draw:
    """Seeded sizes and float64 tensors. Each name has its own stream, so a subset has the same data."""

    def __init__(self, seed: int, name: str) -> None:
        self.rng = np.random.default_rng([seed, zlib.crc32(name.encode())])

    def size(self, low: int, high: int) -> int:
        """A size that leaves a partial tile, for any tile of 8 or more."""
        return int(self.rng.choice([size for size in range(low, high + 1) if size % 8]))

    def scale(self, low: float, high: float) -> float:
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> torch.Tensor:
        return torch.from_numpy(self.rng.normal(mean, scale, shape))

    def integers(self, high: int, *shape: int) -> torch.Tensor:
        return torch.from_numpy(self.rng.integers(0, high, shape))

    def some(self, names: list[str], count: int) -> list[str]:
        return [str(name) for name in self.rng.choice(names, min(count, len(names)), replace=False)]


@dataclass(frozen=True)
class Problem:
    """A reference, its data and a hand-written kernel.

    Attributes:
        gradients: The inputs that require a gradient. With none, the problem runs forward only.
        triton: The name of a class in `triton_kernels`, which is imported only if Triton is installed.
    """

    name: str
    reference: Callable
    inputs: Callable[[Draw], dict[str, torch.Tensor]]
    fused: type[Kernel]
    gradients: tuple[str, ...]
    params: dict[str, object] = field(default_factory=dict)
    triton: str = ""

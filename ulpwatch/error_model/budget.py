"""A correct kernel's error, split by source."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ulpwatch.tensors.dtypes import Array, Shape

Size = Array | float

# Each source of noise, and the multiple of it by which it may push all elements the same way.
STEADY_SHARES = {
    "arithmetic": 1.0,
    "rounding": 0.5,
    "drift": 2.0,
    "intermediate": 0.0,
    "operands": 2.0,
    "flush": 2.0,
}
SIGNIFICAND_BINS = 2**12


class Emulation(NamedTuple):
    """What one kind of correct kernel computes before its output is rounded, give or take `slack`."""

    values: Array
    slack: Size = 0.0


class Budget:
    """Noise by the names in `STEADY_SHARES`, with two further parts that are not noise.

    `alike` is error that elements may have in common beyond those shares. `reserve` is the noise that the
    worst case adds. `repetition` is the probability that two elements round an intermediate value alike.
    """

    def __init__(self, repetition: float = 0.0, /, **parts: Size) -> None:
        self.repetition = repetition
        self.parts = parts

    def __add__(self, other: "Budget") -> "Budget":
        both = {name: self.parts[name] + size for name, size in other.parts.items() if name in self.parts}
        return Budget(max(self.repetition, other.repetition), **(self.parts | other.parts | both))

    def mapped(self, change: Callable[[Array], Size]) -> "Budget":
        parts = {name: change(np.asarray(size)) for name, size in self.parts.items()}
        return Budget(self.repetition, **parts)

    def times(self, factor: Size) -> "Budget":
        return self.mapped(lambda size: size * factor)

    def reshaped(self, shape: Shape) -> "Budget":
        return self.mapped(lambda size: size.reshape(shape) if size.ndim else size)

    def shared(self) -> "Budget":
        """For a value that many elements use, so that its roundings do not average out over them."""
        return self + Budget(alike=(2 - STEADY_SHARES["rounding"]) * self.parts["rounding"])

    def store(self, where: Any, piece: "Budget", shape: Shape) -> None:
        """Fills in one region of an output of this shape."""
        for name, size in piece.parts.items():
            if name not in self.parts:
                self.parts[name] = np.zeros(shape)
            np.asarray(self.parts[name])[where] = size

    @property
    def terms(self) -> dict[str, Size]:
        return {name: self.parts[name] for name in STEADY_SHARES if name in self.parts}

    @property
    def noise(self) -> Array:
        return np.asarray(sum(self.terms.values()))

    @property
    def steady(self) -> Array:
        """The error that need not average out over the elements."""
        shares = (STEADY_SHARES[name] * size for name, size in self.terms.items())
        return np.asarray(sum(shares, self.parts.get("alike", 0.0)))


def significand_bins(values: Array) -> Array:
    """The leading fraction bits of float64 values. Those in one bin may be rounded alike."""
    return np.asarray((values.view(np.int64) >> 40) % SIGNIFICAND_BINS)


def significand_counts(values: Array, weights: Array | None = None) -> Array:
    values = np.ravel(values)
    counted = np.isfinite(values) & (values != 0)
    masses = None if weights is None else np.ravel(weights)[counted]
    return np.bincount(significand_bins(values[counted]), masses, SIGNIFICAND_BINS)


def repetition(counts: Array) -> float:
    """The probability that two of the counted values share a bin: one over the number of independent ones."""
    total = float(counts.sum())
    return float(np.square(counts / total).sum()) if total > 0 else 0.0


def coherence(probability: Size) -> Array:
    """The share of the worst case that roundings reach together, if two are alike with this probability.

    One rounding's deviation is at most 0.58 of its worst case, so this is over five deviations of their mean.
    """
    return np.asarray(np.minimum(1.0, 3 * np.sqrt(probability)))

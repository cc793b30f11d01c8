"""A correct kernel's error, split by source.

All sizes are absolute, non-negative, and broadcast to the output. The terms used throughout are:

- noise: the error to expect at an element before the output is rounded. `auto` allows twice the noise.
- systematic error: the part that may have the same sign in many elements, and so does not average out.
  The bias test of `auto` allows the mean error to be this large.
- reserve: what the worst case adds to the noise. A failure beyond it is reported as certain, not likely.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ulpwatch.tensors.arrays import asarray, zeros
from ulpwatch.tensors.dtypes import Array, Shape

# The size of an error: one for each element, or one for all.
ErrorSize = Array | float

# Each source of noise, and the multiple of it that may be systematic. 2 is the whole of its allowance.
SYSTEMATIC_SHARES = {
    "arithmetic": 1.0,  # single operations and library functions
    "rounding": 0.5,  # a sum's roundings of random sign
    "drift": 2.0,  # a sum's roundings of one sign
    "intermediate": 0.0,  # a value stored in 16 bits between two steps
    "partials": 0.0,  # the stored parts of a split sum
    "matrix_unit": 2.0,  # what a GPU's matrix unit loses beyond ordinary additions
    "winograd": 0.125,  # a convolution's transforms
    "operands": 2.0,  # operands narrowed to tf32 or to 16 bits
    "flush": 2.0,  # subnormal values flushed to zero
    "ties": 2.0,  # choices, such as top-k, that rounding may decide either way
}
# Values are grouped by their leading 12 fraction bits, to estimate how many round the same way.
SIGNIFICAND_BINS = 2**12


class Emulation(NamedTuple):
    """The result of one kind of correct kernel before its output is rounded, give or take `slack`."""

    values: Array
    slack: ErrorSize = 0.0


class Budget:
    """An error estimate in named parts, as in `Budget(rounding=a, drift=b) + Budget(arithmetic=c)`.

    The parts named in `SYSTEMATIC_SHARES` add up to the noise. Three more parts are not noise: `reserve`;
    `correlated_error`, which is systematic error beyond those shares; and `shared_error`, the worst case of
    roundings that many elements share, which is systematic as far as the rounded values repeat.

    `counts` are the `significand_counts` of an intermediate value that each element rounds, and
    `shared_counts` those of the shared values. Counts of an output's tiles add up.
    """

    def __init__(
        self, counts: Array | None = None, shared_counts: Array | None = None, /, **parts: ErrorSize
    ) -> None:
        self.counts, self.shared_counts = counts, shared_counts
        self.parts = parts

    def __add__(self, other: "Budget") -> "Budget":
        both = {name: self.parts[name] + size for name, size in other.parts.items() if name in self.parts}
        counts = self.counts if self.repetition >= other.repetition else other.counts
        shared_counts = other.shared_counts if self.shared_counts is None else self.shared_counts
        return Budget(counts, shared_counts, **(self.parts | other.parts | both))

    def mapped(self, change: Callable[[Array], ErrorSize]) -> "Budget":
        """A budget with `change` applied to each part."""
        parts = {name: change(asarray(size)) for name, size in self.parts.items()}
        return Budget(self.counts, self.shared_counts, **parts)

    def times(self, factor: ErrorSize) -> "Budget":
        """The budget of the value multiplied by `factor`, which must not be negative."""
        return self.mapped(lambda size: size * factor)

    def reshaped(self, shape: Shape) -> "Budget":
        return self.mapped(lambda size: size.reshape(shape) if size.ndim else size)

    def as_shared(self) -> "Budget":
        """The budget of a value that many elements use, such as a row's sum.

        Its rounding error does not average out over those elements, so all of it counts as systematic.
        """
        return self + Budget(correlated_error=(2 - SYSTEMATIC_SHARES["rounding"]) * self.parts["rounding"])

    def set_region(self, where: Any, piece: "Budget", like: Array) -> None:
        """Writes `piece` into the region `where` of this budget, in place. `like` has the output's shape."""
        for name, size in piece.parts.items():
            if name not in self.parts:
                self.parts[name] = zeros(like.shape, like)
            asarray(self.parts[name])[where] = size

    @property
    def repetition(self) -> float:
        """The probability that two elements round an intermediate value the same way."""
        return 0.0 if self.counts is None else repetition_probability(self.counts)

    @property
    def terms(self) -> dict[str, ErrorSize]:
        """The parts that make up the noise."""
        return {name: self.parts[name] for name in SYSTEMATIC_SHARES if name in self.parts}

    @property
    def noise(self) -> Array:
        return asarray(sum(self.terms.values()))

    @property
    def systematic_error(self) -> Array:
        """The error that need not average out over the elements."""
        shares = (SYSTEMATIC_SHARES[name] * size for name, size in self.terms.items())
        correlated = self.parts.get("correlated_error", 0.0)
        if self.shared_counts is not None and "shared_error" in self.parts:
            share = correlated_share(repetition_probability(self.shared_counts))
            correlated = correlated + share * self.parts["shared_error"]
        return asarray(sum(shares, correlated))


def significand_bins(values: Array) -> Array:
    """The bin of each float64 value: its leading fraction bits. Values in a bin tend to round alike."""
    return asarray((values.view(np.int64) >> 40) % SIGNIFICAND_BINS)


def significand_counts(values: Array, weights: Array | None = None) -> Array:
    """How many of the finite, non-zero values fall in each bin, or their total weight."""
    values = np.ravel(values)
    counted = np.isfinite(values) & (values != 0)
    masses = None if weights is None else np.ravel(weights)[counted]
    return np.bincount(significand_bins(values[counted]), masses, SIGNIFICAND_BINS)


def repetition_probability(counts: Array) -> float:
    """The probability that two of the counted values share a bin.

    Its reciprocal is the effective number of independent roundings.
    """
    counts = np.asarray(counts)
    total = float(counts.sum())
    return float(np.square(counts / total).sum()) if total > 0 else 0.0


def correlated_share(probability: ErrorSize) -> Array:
    """The share of their worst case that many roundings can reach together.

    `probability` is the chance that two of them are the same. One rounding's standard deviation is at most
    0.58 of its worst case, so the result is over five standard deviations of their mean.
    """
    return asarray(np.minimum(1.0, 3 * np.sqrt(probability)))

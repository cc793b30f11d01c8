"""The error of a product whose quantised weights are first converted to 16 bits.

It is exact for the usual ways of converting them, and known by its size for any other.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from ulpwatch.error_model.budget import Budget
from ulpwatch.ops.block_formats import Quantised
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import FORMATS, Array, DType, integer_range, is_integer, widen
from ulpwatch.tensors.rounding import spacing

# Names a way of converting the weights, in every tile alike.
Way = tuple[str, float]

# Five standard deviations of a uniform error, as a multiple of its limit.
_FIVE_DEVIATIONS = 5 / 3**0.5


class Dequantisation(NamedTuple):
    """How far each way moves the outputs, the likely and the worst move of any, and the outputs' signs."""

    moves: dict[Way, Array]
    likely: Array
    worst: Array
    signs: Array

    @classmethod
    def of(
        cls,
        weights: Quantised,
        left: Array,
        right: Array,
        on_left: bool,
        half: DType,
        element: DType,
        alpha: float,
    ) -> Self:
        """`left` and `right` are the operands, dequantised exactly."""

        def times(factor: Array, errors: Array) -> Array:
            return asarray(errors @ factor if on_left else factor @ errors)

        exact, other = (left, right) if on_left else (right, left)
        ways = (
            (way, np.nan_to_num(x - exact, posinf=0, neginf=0))
            for way, x in _dequantised_to(half, weights, element, alpha)
        )
        moves = {way: times(other, errors) for way, errors in ways if errors.any() and other.size}
        limits = np.where(exact == 0, 0.0, spacing(exact, FORMATS[half]) / 2)
        worst = times(np.abs(other), limits)
        likely = np.minimum(_FIVE_DEVIATIONS * np.sqrt(times(np.square(other), np.square(limits))), worst)
        return cls(moves, likely, worst, np.sign(times(other, exact)))

    def sums(self, shared_axis: int) -> dict[tuple[Way, bool], Array]:
        """The moves in units of the likely one, upwards and outwards, added up along this axis.

        The outputs along it meet the same rounded weights, so what they share does not average out.
        """
        return {
            (way, outwards): np.asarray((np.nan_to_num(x / self.likely) * direction).sum(shared_axis))
            for way, x in self.moves.items()
            for outwards, direction in ((False, 1), (True, self.signs))
        }

    def budget(self, shared_axis: int, lean: float | None) -> Budget:
        """`lean` is the whole op's, if this is only a tile of it."""
        moves, likely, worst, _ = self
        if lean is None:
            lean = lean_of(x / likely.shape[shared_axis] for x in self.sums(shared_axis).values())
        if not (moves or lean):
            return Budget()
        largest = np.max(np.abs(np.stack([*moves.values(), np.zeros_like(likely)])), 0)
        return Budget(
            intermediate=np.maximum(likely, largest) / 2,
            correlated_error=np.minimum(lean * likely, np.maximum(likely / 2, largest)),
            reserve=(worst - likely) / 2,
        )


def lean_of(means: Iterable[Array]) -> float:
    """How far from zero the mean error may lie, from the means that `sums` gives for each way."""
    leans = (abs(x.mean()) + 3 * np.sqrt(np.square(x).mean() / x.shape[-1]) for x in means)
    return float(max(leans, default=0.0))


def _dequantised_to(
    half: DType, weights: Quantised, element: DType, alpha: float
) -> Iterator[tuple[Way, Array]]:
    """The weights as each usual sequence of 16-bit steps gives them."""

    def rounded(values: Array) -> Array:
        return values.astype(half).astype(np.float32)

    values = weights.values.astype(np.float32)
    scale = np.ones((1, 1)) if weights.scale is None else widen(weights.scale)
    zero = np.zeros((1, 1)) if weights.zero is None else widen(weights.zero)
    centred = values - weights.expanded(zero.astype(np.float32))
    for factor in {1.0, alpha} - {0.0}:
        folded = (scale * factor).astype(np.float32)
        yield ("once", factor), widen(rounded(centred * weights.expanded(folded))) / factor
        if np.any(rounded(folded) != folded) or np.any(zero % 1):
            yield (
                ("each step", factor),
                widen(rounded(rounded(centred) * weights.expanded(rounded(folded)))) / factor,
            )
    if weights.zero is None:
        return
    # The zero point becomes an offset to add. PyTorch's int4 kernels first subtract the middle of the range.
    scale, middle = rounded(scale), (sum(integer_range(element)) + 1) // 2 if is_integer(element) else 0
    for centre in {0, middle}:
        scaled = (values - centre) * weights.expanded(scale)
        offset = weights.expanded(rounded((centre - zero) * scale))
        yield ("fused offset", centre), rounded(scaled + offset)
        yield ("offset", centre), rounded(rounded(scaled) + offset)

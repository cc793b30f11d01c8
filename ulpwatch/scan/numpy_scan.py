"""Measures one block with NumPy. This is the definition that tests hold the compiled scan to."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ulpwatch.report.heatmap import HeatmapPainter
from ulpwatch.report.stats import HISTOGRAM_BINS, Stats, WorstElements, dot, with_squares
from ulpwatch.rules.base import ElementRule, ElementTally
from ulpwatch.tensors.arrays import zeros
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import Array, is_complex
from ulpwatch.tensors.layout import flat_piece

# So many elements, and their temporaries, stay in the cache.
BLOCK_ELEMENTS = 2**16
# The least severity of a rejected element. It is still above 1 in a float32 heatmap.
JUST_FAILING = 1 + 2.0**-23

_BIN_STARTS = np.uint64(1) << np.arange(HISTOGRAM_BINS - 1, dtype=np.uint64)
_FEW_DISTANCES = 2**11


@dataclass(frozen=True)
class BlockMeasurement:
    stats: Stats
    tallies: list[ElementTally]
    # For each rule, the numbers of some elements among which its first worst value lies.
    places: list[range]


class Measurer:
    """Takes the pieces of one scan, from any thread. It paints the heatmap and keeps the worst elements."""

    def __init__(
        self, compared: ComparedTensors, rules: Sequence[ElementRule], painter: HeatmapPainter, floor: float
    ) -> None:
        self.compared, self.rules, self.painter = compared, rules, painter
        self.worst_elements = WorstElements(floor)
        # The names of the auxiliary tensors that `measure` reads.
        self.needs: Collection[str] = compared.aux_tensors.keys()

    def flatten(self, role: str, piece: Array) -> Array:
        return flat_piece(piece, ())

    def measure(self, start: int, block: Block) -> BlockMeasurement:
        severity, judged = apply_rules(self.rules, block)
        self.painter.paint(start, severity)
        self.worst_elements.offer(start, severity)
        places = [range(start + offset, start + offset + 1) for _, offset in judged]
        return BlockMeasurement(block_stats(block), [tally for tally, _ in judged], places)

    def worst(self) -> list[tuple[float, int]]:
        """Severity and element number, worst first."""
        return self.worst_elements.ranked()


def apply_rules(rules: Sequence[ElementRule], block: Block) -> tuple[Array, list[tuple[ElementTally, int]]]:
    """Each element's severity: its worst share of an allowance, above 1 exactly where a rule rejects it.

    With no rule it is the absolute error. It is never NaN.
    """
    severity = zeros(block.actual.shape, block.expected) if rules else absolute_severity(block)
    return severity, [apply_rule(rule, block, severity) for rule in rules]


def absolute_severity(block: Block) -> Array:
    return np.where(block.finite, block.error, np.where(block.same, 0.0, np.inf))


def apply_rule(rule: ElementRule, block: Block, severity: Array) -> tuple[ElementTally, int]:
    """Counts what `rule` rejects, finds its first worst element, and raises `severity` in place."""
    values, accepted = rule.judge(block)
    limit = rule.limit
    if np.count_nonzero(accepted) == accepted.size and (worst := values[at := int(values.argmax())]) <= limit:
        if limit:
            np.maximum(severity, values if limit == 1 else values / limit, out=severity)
        return ElementTally(0, float(worst)), at
    # The rule's own arithmetic decides each verdict; the figures only have to agree with it.
    passing = np.where(np.isfinite(values), np.minimum(values, limit), 0.0)
    failing = np.where(np.isnan(values), np.inf, np.maximum(values, limit))
    values = np.where(accepted, passing, failing)
    np.maximum(severity, severities(values, accepted, limit), out=severity)
    at = int(values.argmax())
    return ElementTally(accepted.size - int(np.count_nonzero(accepted)), float(values[at])), at


def severities(values: Array, accepted: Array, limit: float) -> Array:
    """Each value as a share of the limit, above 1 exactly where it was rejected."""
    if limit:
        return np.where(accepted, values / limit, np.maximum(values / limit, JUST_FAILING))
    return np.where(accepted, 0.0, values + JUST_FAILING)


def block_stats(block: Block) -> Stats:
    count, mismatches = block.actual.size, 0
    if not math.isfinite(block.max_error):
        mismatches = int(np.count_nonzero(~block.finite & ~block.same))
        block = block.subset(block.finite)
    if not (finite := block.actual.size):
        return Stats(count, mismatches)
    difference, error_scale, error_squares = with_squares(block.difference)
    actual, actual_scale, actual_squares = with_squares(block.wide_actual)
    expected, expected_scale, expected_squares = with_squares(block.wide_expected)
    error = block.error if error_scale == 1 else np.abs(difference)
    norms, max_ulp = math.sqrt(actual_squares * expected_squares), int(block.steps.max())
    return Stats(
        count=count,
        nonfinite_mismatches=mismatches,
        finite=finite,
        max_abs=block.max_error,
        max_rel=_max_relative_error(block),
        max_ulp=max_ulp,
        mean_abs=float(error.sum()) / finite * error_scale,
        mean_signed=math.nan
        if is_complex(difference.dtype)
        else float(difference.sum()) / finite * error_scale,
        rms_error=math.sqrt(error_squares / finite) * error_scale,
        rms_actual=math.sqrt(actual_squares / finite) * actual_scale,
        rms_expected=math.sqrt(expected_squares / finite) * expected_scale,
        cosine=dot(actual, expected) / norms if norms else 0.0,
        histogram=_histogram(block.steps, max_ulp),
    )


def _max_relative_error(block: Block) -> float:
    """Over the references that are not zero."""
    ratios = block.error / block.magnitude
    # A maximum with a mask is many times slower, and only a zero reference or an overflow needs it.
    largest = float(np.fmax.reduce(ratios, initial=-1.0))
    if math.isfinite(largest) and math.isfinite(block.max_error):
        return largest
    return float(np.max(ratios, where=block.magnitude > 0, initial=-1.0))


def _histogram(steps: Array, largest: int) -> Array:
    """A comparison for each bin is quicker than a search for each distance, until few distances remain."""
    counts, remaining = np.zeros(HISTOGRAM_BINS, np.int64), steps.size
    for number, start in enumerate(_BIN_STARTS[: largest.bit_length()].tolist()):
        if steps.size <= _FEW_DISTANCES:
            return counts + np.bincount(_BIN_STARTS.searchsorted(steps, "right"), minlength=HISTOGRAM_BINS)
        beyond = steps >= start
        found = int(np.count_nonzero(beyond))
        counts[number], remaining = remaining - found, found
        steps = steps.compress(beyond) if found <= _FEW_DISTANCES else steps
    counts[largest.bit_length()] = remaining
    return counts

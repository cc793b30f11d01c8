"""What the checks could have caught: the smallest uniform relative error, and an all-zero output."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulpwatch.report.heatmap import HeatmapPainter
from ulpwatch.report.model import Caveat, Verdict
from ulpwatch.rules.base import ElementRule, Evidence, Rule
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.scan.numpy_scan import BLOCK_ELEMENTS
from ulpwatch.scan.scanner import scan
from ulpwatch.tensors.arrays import piece_size
from ulpwatch.tensors.blocks import Block, FloatBlock
from ulpwatch.tensors.compared import ComparedTensors, zeroed
from ulpwatch.tensors.dtypes import (
    Array,
    dtype_of,
    format_of,
    integer_range,
    is_integer,
    widen,
)
from ulpwatch.tensors.layout import flat_piece, row_major_pieces
from ulpwatch.tensors.rounding import round_to

Check = tuple[Rule, Evidence, Verdict]

_CANDIDATES = 4
# Relative errors to try: steps of 4, and then steps of 2% below the first that is caught.
_COARSE = 4.0 ** np.arange(-28, 100)
_FINE = 16.0 ** np.linspace(-1, 0, 128)
_HALVINGS = 14


def sensitivity(checks: Sequence[Check]) -> float | None:
    """The smallest uniform relative error that the checks would catch, or None if they catch none.

    It is found on a sample. Further elements could only lower it.
    """
    checks = _active_checks(checks)
    sample = _scalable_sample(checks[0][1]) if checks else None
    if sample is None:
        return None
    smallest = math.inf
    for rule, evidence, verdict in checks:
        whole = rule.sensitivity(evidence, verdict)
        smallest = min(smallest, _search_whole(rule, sample) if whole is None else whole)
        if isinstance(rule, ElementRule):
            known = rule.first_rejected(sample) if _is_ordinary(sample) else None
            smallest = min(smallest, _search_elements(rule, sample) if known is None else known)
    return smallest if smallest < math.inf else None


def vacuous_warning(checks: Sequence[Check], smallest: float | None) -> list[Caveat]:
    """The warning that an all-zero output would pass, if it would.

    A sample can only prove that zeros fail, so the warning takes a second scan.
    """
    checks = _active_checks(checks)
    if not checks or any(_rejects_zeros(*check) for check in checks):
        return []
    compared = checks[0][1].compared
    zeros = np.broadcast_to(np.zeros((), dtype_of(compared.actual)), compared.actual.shape)
    if (stats := checks[0][1].stats).finite < stats.count:
        if not stats.finite:
            return []
        # One infinity would reject zeros, however little is asked of the other elements.
        zeros = np.concatenate([zeroed(block) for block in compared.blocks()]).reshape(zeros.shape)
    if not _passes([rule for rule, _, _ in checks], replace(compared, actual=zeros)):
        return []
    apart = ", apart from its NaN and infinities," if stats.finite < stats.count else ""
    message = f"An all-zero output{apart} would pass this check."
    if smallest is not None:
        message += f" The smallest uniform relative error that it would catch is {smallest:.3g}."
    return [Caveat("vacuous", message)]


def _active_checks(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check[1].stats.count and not isinstance(check[0], NoCheck)]


def _passes(rules: Sequence[Rule], compared: ComparedTensors) -> bool:
    found = scan(compared, rules, HeatmapPainter(compared.actual.shape))
    return all(rule.conclude(evidence).passed for rule, evidence in zip(rules, found.evidence, strict=True))


def _block_passes(rule: Rule, block: Block) -> bool:
    return _passes([rule], ComparedTensors(block.actual, block.expected, block.aux_tensors))


def _rejects_zeros(rule: Rule, evidence: Evidence, verdict: Verdict) -> bool:
    if (known := rule.rejects_zeros(evidence, verdict)) is not None:
        return known
    zeros = evidence.compared.zeroed_sample
    return not (rule.judge(zeros)[1].all() if isinstance(rule, ElementRule) else _block_passes(rule, zeros))


def _scalable_sample(evidence: Evidence) -> Block | None:
    """A sample of the elements whose reference a factor would change."""
    compared, stats = evidence.compared, evidence.stats
    sample = compared.zeroed_sample
    usable = _is_scalable(sample.wide_expected)
    if usable.any():
        return sample if usable.all() else sample.subset(usable)
    if stats.finite == stats.count and not stats.rms_expected:
        return None
    for start, index in row_major_pieces(compared.expected.shape, piece_size(BLOCK_ELEMENTS)):
        offsets = np.flatnonzero(_is_scalable(widen(flat_piece(compared.expected, index))))
        if offsets.size:
            return compared.at(start + np.asarray(offsets[: sample.actual.size]))
    return None


def _is_scalable(reference: Array) -> Array:
    return np.asarray(np.isfinite(reference) & (reference != 0))


def _is_ordinary(sample: Block) -> bool:
    """Real floats, with no saturation or overflow to upset a closed form."""
    wide = isinstance(sample, FloatBlock) and sample.actual.itemsize > 1
    return wide and bool(np.isfinite(sample.wide_rounded).all())


def _scaled(block: Block, errors: Array | float) -> Block:
    """With the output of a kernel that is right but for these relative errors."""
    actual = round_to(block.wide_expected + block.wide_expected * errors, block.actual.dtype)
    return block.with_actual(actual)


def _search_elements(rule: ElementRule, sample: Block) -> float:
    """Finds the error roughly on the largest elements, and then closely on those that react most to it."""
    largest = _highest(np.abs(sample.wide_expected))
    # Too small is tried only if too large is never caught, as where the output saturates.
    for sign in (1, -1):
        rough = _first_caught(rule, sample, largest, sign * _COARSE)
        if rough < math.inf:
            values, accepted = rule.judge(_scaled(sample, sign * rough))
            most_sensitive = _highest(np.where(accepted, -1.0, values))
            return min(rough, _first_caught(rule, sample, most_sensitive, sign * rough * _FINE))
    return math.inf


def _highest(values: Array) -> Array:
    count = min(values.size, _CANDIDATES)
    return np.argpartition(values, -count)[-count:]


def _first_caught(rule: ElementRule, sample: Block, candidates: Array, errors: Array) -> float:
    """Tries every error on every candidate, all in one block."""
    trials = sample.subset(candidates[np.arange(errors.size * candidates.size) % candidates.size])
    accepted = rule.judge(_scaled(trials, errors.repeat(candidates.size)))[1]
    return math.inf if accepted.all() else abs(float(errors[accepted.argmin() // candidates.size]))


def _search_whole(rule: Rule, sample: Block) -> float:
    """Bisects the exponent, short of where the output would overflow and fail for that reason."""
    dtype = sample.actual.dtype
    largest = integer_range(dtype)[1] if is_integer(dtype) else format_of(dtype).largest
    room = float(np.clip(largest / 4 / np.abs(sample.wide_expected).max(), 0.25, 2.0**40))
    caught_at = next(
        (error for error in (room, -0.999) if not _block_passes(rule, _scaled(sample, error))), None
    )
    if caught_at is None:
        return math.inf
    low, high, sign = -56.0, math.log2(abs(caught_at)), math.copysign(1, caught_at)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        caught = not _block_passes(rule, _scaled(sample, sign * 2**middle))
        low, high = (low, middle) if caught else (middle, high)
    return float(2**high)

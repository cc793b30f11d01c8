"""Whether a passing series' error has grown. docs/explanation/history.md has the method."""

import math
from collections.abc import Sequence
from itertools import pairwise, takewhile
from statistics import median
from typing import NamedTuple

# A verdict depends on no more than this many earlier observations.
WINDOW = 20

# Less 1%, as rounding the output can leave a doubled error just short of 2.
_DOUBLED = 1.98
# The least rise that counts when inputs vary. A maximum moves in whole ULPs and binades, so it doubles by
# chance.
_LEAST_FACTORS = {"rmse": 1.5, "max_abs": 4.5}
LEAST_STEP = 1.2
_SPREADS = 5.0
_RECENT = 5
# The spread of the log of an error that has no history to show its own.
_ASSUMED_SPREAD = 0.35
# The same for a single element. More elements average it out.
_ELEMENT_SPREAD = 0.7
# The median distance between two draws of a standard normal.
_MEDIAN_STEP = 0.954
# After this many exact elements, any error is a drift.
_EXACT_ELEMENTS = 1000


class Observation(NamedTuple):
    """The error of a passing result."""

    max_abs: float | None
    rmse: float | None
    element_count: int | None
    inputs_digest: str | None


class Drift(NamedTuple):
    statistic: str
    before: float
    after: float

    @property
    def factor(self) -> float:
        """Infinite if the output had been exact."""
        return self.after / self.before if self.before else math.inf


def may_drift(previous: Observation, current: Observation) -> bool:
    """False means that `find_drift` would say no whatever came earlier, which then need not be read."""
    step = 1 if _same_inputs(previous, current) else LEAST_STEP
    return any(
        before is not None and after is not None and after > step * before
        for before, after in ((previous.max_abs, current.max_abs), (previous.rmse, current.rmse))
    )


def find_drift(earlier: Sequence[Observation], current: Observation) -> Drift | None:
    """`earlier` has a passing observation for each commit, oldest first. A lasting rise is reported once."""
    if not earlier or not may_drift(earlier[-1], current):
        return None
    earlier = earlier[-WINDOW:]
    seeded = [*takewhile(lambda other: _same_inputs(other, current), reversed(earlier))][::-1]
    # One change of fixed inputs sets a new level, and says nothing of the kernel.
    if not seeded and _same_inputs(earlier[-2:][0], earlier[-1]):
        return None
    found = []
    for statistic in _LEAST_FACTORS:
        errors, after = _errors(seeded or earlier, statistic), getattr(current, statistic)
        if not errors or not after:
            continue
        if seeded and (after >= _DOUBLED * max(errors) or not _jitters(_errors(seeded, "rmse"))):
            before = _doubled_from(errors, after)
        else:
            before = _stands_out_from(errors, after, current.element_count or 1, _LEAST_FACTORS[statistic])
        found += [] if before is None else [Drift(statistic, before, after)]
    return max(found, key=lambda drift: (drift.factor, drift.statistic == "max_abs"), default=None)


def is_beyond_chance(drift: Drift, elements: int) -> bool:
    """Whether rounding other inputs is unlikely to raise the error of so few elements so far."""
    return math.log(drift.factor) >= _SPREADS * _ELEMENT_SPREAD / math.sqrt(elements)


def _same_inputs(first: Observation, second: Observation) -> bool:
    return first.inputs_digest is not None and first.inputs_digest == second.inputs_digest


def _errors(observations: Sequence[Observation], statistic: str) -> list[float]:
    return [error for each in observations if (error := getattr(each, statistic)) is not None]


def _jitters(errors: Sequence[float]) -> bool:
    """Whether errors go up and down, as when a kernel sums in no fixed order. Most edits leave them alone."""
    rises = sum(after > before for before, after in pairwise(errors))
    falls = sum(after < before for before, after in pairwise(errors))
    return min(rises, falls) >= max(2, len(errors) / 5)


def _doubled_from(errors: Sequence[float], after: float) -> float | None:
    """Returns the least error since the last drift, if `after` is double that. So small steps add up."""
    level = errors[0]
    for error in errors[1:]:
        level = error if error >= _DOUBLED * level else min(level, error)
    return level if after >= _DOUBLED * level else None


def _stands_out_from(errors: Sequence[float], after: float, elements: int, least: float) -> float | None:
    """Returns the recent median, if `after` is further above it than the series' own noise explains."""
    if after <= LEAST_STEP * max(errors[-3:]):
        return None
    logs = [math.log(error) for error in errors if 0 < error < math.inf]
    if not logs:
        return 0.0 if not any(errors) and len(errors) * elements >= _EXACT_ELEMENTS else None
    level = median(logs[-_RECENT:])
    needed = max(_SPREADS * _spread(logs, elements), math.log(least))
    return math.exp(level) if math.log(after) - level >= needed else None


def _spread(logs: Sequence[float], elements: int) -> float:
    """Estimates the noise from successive differences, which an earlier change of level hardly moves."""
    steps = [abs(after - before) for before, after in pairwise(logs)]
    measured = median(steps) / _MEDIAN_STEP if steps else 0.0
    pooled = (len(steps) * measured + 2 * _ASSUMED_SPREAD) / (len(steps) + 2)
    # The error of a few elements is noisy, however calm a short history looks.
    return max(pooled, _ELEMENT_SPREAD / math.sqrt(elements))

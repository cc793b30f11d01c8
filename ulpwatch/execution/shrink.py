"""Shrinks a failed case: finds the smallest dims at which it still fails in the same way."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

from ulpwatch.cases.plan import CasePlan, plan_point
from ulpwatch.errors import InputError
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.execution.inputs import FetchTensor
from ulpwatch.execution.result import CaseResult
from ulpwatch.jsonable import Json
from ulpwatch.limits import SHRINK_TIME_S
from ulpwatch.report.model import Report
from ulpwatch.report.summary import headline
from ulpwatch.tensors.layout import TensorType

Dims = dict[str, int]
# Tile bugs come and go from one size to the next, so each size up to this is tried.
_EVERY_SIZE_UP_TO = 33


class _OutOfTimeError(Exception):
    pass


def shrink_case(
    plan: CasePlan, failure: Report, fetch: FetchTensor, run: Callable[[CasePlan], CaseResult]
) -> Json:
    """Returns the report's `shrunk` entry. Other failures do not count: a size may be unsupported."""
    describe = cache(lambda identifier: TensorType.of(fetch(identifier)))
    deadline = time.monotonic() + min(SHRINK_TIME_S, plan.case.judging_time_s)
    attempts, smallest = 0, (plan, failure)

    def resized(dims: Dims) -> CasePlan | None:
        with contextlib.suppress(InputError):
            return plan_point(replace(plan.point, dims={**plan.point.dims, **dims}), describe)
        return None

    def still_fails(dims: Dims) -> bool:
        nonlocal attempts, smallest
        if time.monotonic() > deadline:
            raise _OutOfTimeError
        candidate = resized(dims)
        # A dim that sets no shape, such as a tile size, is a setting and not a size.
        if candidate is None or _shapes(candidate) == _shapes(smallest[0]):
            return False
        attempts += 1
        with without_diagnosis():
            report = run(candidate).report
        if report is None or _symptoms(report) != _symptoms(failure):
            return False
        smallest = candidate, report
        return True

    complete = False
    with contextlib.suppress(_OutOfTimeError):
        shrink(plan.point.dims, still_fails)
        complete = True
    shown = smallest[1]
    if shown is not failure:
        # Run the smallest case again to diagnose it. If a race does not recur, keep the undiagnosed report.
        again = run(smallest[0]).report
        shown = again if again is not None and _symptoms(again) == _symptoms(failure) else shown
    summary = headline(shown.to_dict())
    return {"dims": smallest[0].point.dims, "attempts": attempts, "complete": complete, "headline": summary}


def _shapes(plan: CasePlan) -> list[object]:
    return [*(operand.type.shape for operand in plan.operands.values()), *map(_shapes, plan.members.values())]


def _symptoms(report: Report) -> tuple[object, ...]:
    wrong = [not check.passed for check in report.checks]
    return report.failed, report.shows, report.has_stray_write, wrong, bool(report.stats.nonfinite_mismatches)


def shrink(dims: Mapping[str, int], still_fails: Callable[[Dims], bool]) -> Dims:
    """Lowers one dim at a time, largest first, until none can be lowered. Each failure found is adopted."""
    best, passed = dict(dims), set[tuple[int, ...]]()

    def adopt(name: str, size: int) -> bool:
        candidate = {**best, name: size}
        if tuple(candidate.values()) in passed or not still_fails(candidate):
            passed.add(tuple(candidate.values()))
            return False
        best[name] = size
        return True

    before = None
    while before != best:
        before = dict(best)
        for name in sorted(best, key=best.__getitem__, reverse=True):
            _lower(best[name], partial(adopt, name))
    return best


def _lower(current: int, adopt: Callable[[int], bool]) -> None:
    """Tries small sizes and those around powers of two, adopts the first that fails, and bisects below it."""
    powers = {2**bits + step for bits in range(current.bit_length()) for step in (-1, 0, 1)}
    passing = 0
    for size in sorted(size for size in {*range(_EVERY_SIZE_UP_TO + 1), *powers} if 0 < size < current):
        if adopt(size):
            current = size
            break
        passing = size
    while current - passing > 1:
        middle = (current + passing) // 2
        passing, current = (passing, middle) if adopt(middle) else (middle, current)

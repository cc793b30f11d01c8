"""What the wrong elements hold: the poison, zero, NaN or infinity."""

import numpy as np

from ulpwatch.backends.guards import poison
from ulpwatch.comparison.report import Finding
from ulpwatch.diagnose.failure import Failure
from ulpwatch.diagnose.points import Points
from ulpwatch.diagnose.wording import counted, finding, number
from ulpwatch.tensors.dtypes import Array, is_integer, python_values, widen


def unwritten(failure: Failure, in_a_region: bool) -> Finding | None:
    """Scattered infinities are more often computed than left behind, so they must form a region."""
    points = failure.points
    value = poison(points.dtype, for_output=True)
    is_nan = bool(np.isnan(widen(value)).all())
    held = points.wrong & (np.isnan(points.actual) if is_nan else points.stored == value[0])
    if points.dtype.kind == "b" or not held.any() or _overflowed(points, held):
        return None
    if np.any(points.wrong & ~held & ~np.isfinite(points.actual)):
        return None
    in_runs = held.sum() >= 4 and np.mean(held[1:][held[:-1]]) >= 0.75
    unmistakable = is_integer(points.dtype) and points.dtype.itemsize >= 4
    alone = _accounts_for(points, held) and (in_a_region or (held.all() and len(points) > 1))
    # A small integer's poison is also an ordinary value.
    if not (alone or unmistakable or (in_runs and not is_integer(points.dtype))):
        return None
    shown = python_values(value.real)[0]
    clause = f"{_share(failure, held)} {shown}, the poison of an output that was never written"
    return finding("unwritten", clause, _examined(failure))


def zeros(failure: Failure) -> Finding | None:
    points = failure.points
    held = points.wrong & (points.actual == 0)
    # Where zero is a common result, as in small integers, a wrong element may be zero by chance.
    chance = max(float(np.mean(points.reference == 0)), 0.5 if points.dtype.kind == "b" else 0)
    if not _accounts_for(points, held) or chance ** int(held.sum()) > 0.05:
        return None
    largest = number(float(np.abs(points.reference[held]).max()))
    clause = f"{_share(failure, held)} zero, where the reference's magnitude reaches {largest}"
    return finding("zeros", clause, _examined(failure))


def nonfinite(failure: Failure) -> Finding | None:
    points = failure.points
    held = points.wrong & ~np.isfinite(points.actual) & np.isfinite(points.reference)
    if not held.any():
        return None
    values = points.actual[held]
    kinds = [name for name, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(values).any()]
    clause = f"{_share(failure, held)} {' or '.join(kinds)} where the reference is finite"
    if _overflowed(points, held):
        clause += f": all those from a magnitude of {number(float(np.abs(points.reference[held]).min()))} up"
    return finding("nonfinite", clause, _examined(failure))


def _accounts_for(points: Points, held: Array) -> bool:
    return bool(held.any() and held.sum() >= 0.9 * points.wrong.sum())


def _overflowed(points: Points, held: Array) -> bool:
    """Whether these elements are just those with the largest references."""
    size, others = np.abs(points.reference), ~held & points.block.finite
    return bool(others.any() and size[held].min() > size[others].max())


def _share(failure: Failure, held: Array) -> str:
    count = int(held.sum())
    total = counted(failure.actual.size, "element") if failure.complete else "them"
    return f"{count:,} of {total} {'holds' if count == 1 else 'hold'}"


def _examined(failure: Failure) -> int | None:
    return None if failure.complete else len(failure.points)

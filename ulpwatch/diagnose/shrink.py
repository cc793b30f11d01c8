"""Finds small dims at which a failure remains."""

from collections.abc import Callable, Mapping
from functools import partial

Dims = dict[str, int]

# Tile bugs come and go from one size to the next, so each size up to this is tried.
_EVERY_SIZE_UP_TO = 33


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
    """Takes the first of the likely sizes that fails, and then bisects below it."""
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

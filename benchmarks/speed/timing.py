"""How things are timed, and a row of the table."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

Work = Callable[[], object]


def median_times(*works: Work, rounds: int = 7, calls: int = 1, warm: bool = True) -> list[float]:
    """The median seconds of one call of each. They take turns, so that a busy spell slows all equally."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + warm):
        for work, taken in zip(works, times, strict=True):
            started = time.perf_counter()
            for _ in range(calls):
                work()
            taken.append((time.perf_counter() - started) / calls)
    return [median(taken[warm:]) for taken in times]


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 9.995e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


class Ratio(NamedTuple):
    """`target` is the largest acceptable ratio of `seconds` to `peer_seconds`."""

    work: str
    seconds: float
    peer: str
    peer_seconds: float
    target: float | None = None

    def cells(self) -> tuple[str, ...]:
        ratio = self.seconds / self.peer_seconds
        peer = f"{self.peer}: {duration(self.peer_seconds)}"
        verdict = (
            ("", "")
            if self.target is None
            else (_times(self.target), "yes" if ratio <= self.target else "no")
        )
        return self.work, duration(self.seconds), peer, _times(ratio), *verdict


class Amount(NamedTuple):
    """A figure that has no peer, such as a size or a rate."""

    work: str
    value: float
    unit: str
    target: float | None = None

    def cells(self) -> tuple[str, ...]:
        met = "yes" if self.value <= (self.target or 0) else "no"
        verdict = ("", "") if self.target is None else (f"{self.target:g} {self.unit}", met)
        shown = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return self.work, f"{shown} {self.unit}", "", "", *verdict


Row = Ratio | Amount


def _times(ratio: float) -> str:
    return f"1/{1 / ratio:.3g}" if ratio < 0.2 else f"{ratio:.3g}"

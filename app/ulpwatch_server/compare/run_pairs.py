"""Pairs the results of two runs, and sorts the pairs into the lists that the comparison shows."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import partial
from typing import Literal, NamedTuple

from sqlalchemy.orm import Session

from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.history.cache import cached
from ulpwatch_server.history.changes import Changes, changes_against, samples_of_same_code
from ulpwatch_server.history.samples import Sample, read_samples, what_changed
from ulpwatch_server.history.transitions import Change

# An error within either of these is noise, and a factor between two such errors means nothing.
_NOISE_SHARE, _NOISE_ULP = 0.01, 2

Difference = Literal["nonfinite", "verdict", "noise"]


class Pair(NamedTuple):
    """One case in both runs. At least one of `before` and `after` is there."""

    name: str
    before: Sample | None
    after: Sample | None
    change: Change | None = None

    @property
    def changed(self) -> list[str]:
        return what_changed(self.before, self.after)

    def ratio(self, metric: str) -> float | None:
        old, new = getattr(self.before, metric, None), getattr(self.after, metric, None)
        if old is None or new is None:
            return None
        old, new = max(old, 0.0), max(new, 0.0)
        return 1.0 if old == new else new / old if old else math.inf

    @property
    def difference(self) -> Difference | None:
        """What to show in place of the ratio, if anything."""
        old, new = self.before, self.after
        if self.difference_in_kind or not (old and new and old.settled and new.settled):
            return self.difference_in_kind
        return "noise" if max(_above_noise(old), _above_noise(new)) <= 1 else None

    @property
    def difference_in_kind(self) -> Difference | None:
        """How the two differ, if in more than their figures."""
        old, new = self.before, self.after
        if not (old and new and (old.broken or new.broken) and old.settled and new.settled):
            return None
        if _has_nan(old) != _has_nan(new):
            return "nonfinite"
        return None if old.broke_like(new) else "verdict"

    def rank(self, metric: str) -> tuple[float, ...]:
        """The sort key, largest first. A factor counts only as far as it reaches above the noise."""
        if difference := self.difference_in_kind:
            return 2, _fails(self.after), difference == "nonfinite"
        failing = _fails(self.before) or _fails(self.after)
        if not (self.before and self.after and (ratio := self.ratio(metric)) is not None):
            return failing, 0
        if ratio == 1:
            return failing, 0, ratio
        reach = max(_above_noise(self.before), _above_noise(self.after))
        factor = max(ratio, 1 / ratio) if ratio else math.inf
        return failing, min(factor, reach), ratio


def _has_nan(sample: Sample) -> bool:
    return sample.broken and bool(sample.nonfinite_mismatches)


def _above_noise(sample: Sample) -> float:
    """Returns how many times its error is above the noise. A failure is never noise."""
    figures = (sample.tolerance_used, _NOISE_SHARE), (sample.max_ulp, _NOISE_ULP)
    heights = [figure / noise for figure, noise in figures if figure is not None]
    return min(heights) if heights and sample.status == "passed" else math.inf


class Comparison(NamedTuple):
    lists: dict[str, list[Pair]]
    titles: dict[str, str]
    # Whether some cases are set against themselves on another device.
    across_devices: bool
    devices: dict[int, list[str]]
    shared: int


def compare_runs(session: Session, run: Run, other: Run, metric: str) -> Comparison:
    key, read = ("comparison", run.id, other.id, metric), partial(_compare, session, run, other, metric)
    return cached(session, run.project, key, read, lambda comparison: len(comparison.lists["all"]))


def _compare(session: Session, run: Run, other: Run, metric: str) -> Comparison:
    same_code, theirs = samples_of_same_code(session, run), read_samples(session, Result.run_id == other.id)
    own = [sample for sample in same_code if sample.run_id == run.id]
    devices = {
        each.id: sorted({x.device for x in samples}) for each, samples in ((run, own), (other, theirs))
    }
    common = set(devices[run.id]).intersection(devices[other.id])
    pairs = sorted(_pairs(own, theirs, common), key=lambda pair: pair.rank(metric), reverse=True)
    across = not common or any(x.before and x.after and x.before.device != x.after.device for x in pairs)
    if across:
        lists = _differences(pairs)
    else:
        lists = _changes(changes_against(session, run, same_code, other, theirs), pairs)
    uneven = [
        pair for pair in pairs if pair.before and pair.after and pair.before.judged != pair.after.judged
    ]
    lists |= {
        "moved": [pair for pair in pairs if _error_differs(pair, metric)],
        "uneven": uneven,
        "all": pairs,
    }
    titles = _titles(run, other, across)
    shared = sum(bool(pair.before and pair.after) for pair in pairs)
    return Comparison({name: lists[name] for name in titles}, titles, across, devices, shared)


def _titles(run: Run, other: Run, across: bool) -> dict[str, str]:
    """Returns the lists' titles in the page's order. Between devices nothing is new or fixed."""
    if across:
        return {
            "new_failures": f"Failing only in run {run.id}",
            "fixed": f"Failing only in run {other.id}",
            "still_failing": "Failing in both",
            "moved": "Error differs",
            "uneven": "A verdict in only one run",
            "added": f"Only in run {run.id}",
            "missing": f"Only in run {other.id}",
            "all": "All cases",
        }
    return {
        "new_failures": "New failures",
        "drifted": "Drifted",
        "flaky": "Flaky",
        "fixed": "Fixed",
        "redefined": "Not failing under other checks or inputs",
        "still_failing": "Still failing",
        "moved": "Error moved",
        "uneven": "A verdict in only one run",
        "added": "Added",
        "missing": "Gone or no longer verified",
        "all": "All cases",
    }


def _pairs(own: Sequence[Sample], theirs: Sequence[Sample], common: Container[str]) -> list[Pair]:
    """Pairs by name, which is unique in a run, unless the case moved between devices that both runs have."""
    unpaired, pairs = {old.name: old for old in theirs}, []
    for new in own:
        old = unpaired.get(new.name)
        moved = old and old.device != new.device and old.device in common and new.device in common
        pairs.append(Pair(new.name, None if moved else unpaired.pop(new.name, None), new))
    return pairs + [Pair(old.name, old, None) for old in unpaired.values()]


def _changes(found: Changes, pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    """Returns the lists of `found` as pairs, in the order of `pairs`."""
    places = {(x.name, sample.device): n for n, x in enumerate(pairs) if (sample := x.after or x.before)}
    lists = {}
    for name, changes in found.lists.items():
        by_place = {places[change.name, change.device]: change for change in changes}
        lists[name] = [pairs[place]._replace(change=by_place[place]) for place in sorted(by_place)]
    return lists


def _differences(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    by_failure = {(False, True): "new_failures", (True, False): "fixed", (True, True): "still_failing"}
    lists: defaultdict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if not (pair.before and pair.after):
            lists["added" if pair.after else "missing"].append(pair)
        elif name := by_failure.get((_fails(pair.before), _fails(pair.after))):
            lists[name].append(pair)
    return lists


def _fails(sample: Sample | None) -> bool:
    return sample is not None and sample.status in ("failed", "error")


def _error_differs(pair: Pair, metric: str) -> bool:
    """Whether the error differs. A crash has no figure, and no figure includes NaN."""
    return bool(pair.difference_in_kind) or pair.ratio(metric) not in (None, 1)

"""Finds the commit that broke a case, or that made its error grow."""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ulpwatch.cli.commit_runs import Outcome, Outcomes, Tester, UntestableError
from ulpwatch.cli.output import one_line
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.report.allowance import defined

Mark = Literal["good", "bad", "skipped"]
# Less growth than this may come from the order of a sum, which some kernels change from run to run.
_LEAST_GROWTH = 1.5
# After a skipped commit the next try lies this share further on, so that a broken stretch is soon left.
_GOLDEN_SHARE = 0.618
# Errors that differ by less than this share are taken for those of one fault.
_SAME_ERROR = 0.05
_NAMES_SHOWN = 5


class Regression(NamedTuple):
    """What is wrong at the bad end. For a drift, that is one case's `statistic` above `limit`."""

    at_bad: Outcomes
    statistic: str | None = None
    limit: float = 0.0

    def bad_cases(self, outcomes: Outcomes) -> list[str]:
        return [name for name in self.at_bad if name in outcomes and self._is_bad(name, outcomes[name])]

    def mark(self, outcomes: Outcomes) -> Mark:
        if self.bad_cases(outcomes):
            return "bad"
        return (
            "good"
            if all(x in outcomes and outcomes[x].status == "passed" for x in self.at_bad)
            else "skipped"
        )

    def is_like_the_end(self, outcomes: Outcomes) -> bool:
        """Whether the cases that are bad here have the errors that they have at the bad end."""
        pairs = (
            (_error(outcomes[x], "rmse"), _error(self.at_bad[x], "rmse")) for x in self.bad_cases(outcomes)
        )
        return all(math.isclose(*pair, rel_tol=_SAME_ERROR) for pair in pairs)

    def words(self, before: Outcomes, after: Outcomes) -> str:
        names = self.bad_cases(after)
        if not self.statistic:
            return f"broke {listed(names)}"
        old, new = (_error(x[names[0]], self.statistic) for x in (before, after))
        growth = f"{new / old:.3g} times as large" if old else "other than zero"
        return f"made the error ({self.statistic}) of {names[0]} {growth}"

    def _is_bad(self, name: str, outcome: Outcome) -> bool:
        # A failure says nothing of a drift, nor a crash of a wrong value.
        if self.statistic:
            return outcome.status == "passed" and _error(outcome, self.statistic) > self.limit
        return outcome.status in ("failed", self.at_bad[name].status)


def regression_between(good: Outcomes, bad: Outcomes) -> Regression:
    """The cases that broke or, if none did, the one whose error grew most."""
    passed = [name for name, x in good.items() if x.status == "passed" and name in bad]
    if broken := {name: bad[name] for name in passed if bad[name].status in ("failed", "crash", "timeout")}:
        return Regression(broken)
    errors = (
        (after / before if before else math.inf, name, statistic, math.sqrt(before) * math.sqrt(after))
        for name in passed
        for statistic in ("rmse", "max_abs")
        if bad[name].status == "passed"
        and (before := defined(good[name].stats[statistic])) is not None
        and 0 < (after := _error(bad[name], statistic)) < math.inf
    )
    factor, name, statistic, middle = max(errors, default=(0.0, "", "", 0.0))
    if factor < _LEAST_GROWTH:
        raise InputError(_why_nothing_changed(good, bad))
    return Regression({name: bad[name]}, statistic, middle)


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _error(outcome: Outcome, statistic: str) -> float:
    return defined(outcome.stats.get(statistic)) or 0.0


def _why_nothing_changed(good: Outcomes, bad: Outcomes) -> str:
    unpassed = [
        (end, name, x)
        for end, outcomes in (("--good", good), ("--bad", bad))
        for name, x in outcomes.items()
        if x.status != "passed" and (name not in bad or bad[name].status != "passed")
    ]
    if not unpassed:
        return f"every case passes at --bad too, and no error is {_LEAST_GROWTH} times as large as at --good"
    # The cases that fail at the bad end are those that the user is after.
    end, name, outcome = min(unpassed, key=lambda x: x[1] in bad and bad[x[1]].status != "failed")
    state = "fails" if outcome.status == "failed" else f"has no verdict ({outcome.status})"
    return f"no case passes at --good and fails at --bad. {name} {state} at {end}: {outcome.words}"


class _Range(NamedTuple):
    """The oldest bad commit, and its ancestors that may be bad too. The first divides them most evenly."""

    bad: str
    suspects: list[str]


@dataclass
class _Search:
    """The verdicts so far. Unlike git, it checks what it has assumed before it blames a commit."""

    tester: Tester
    regression: Regression
    end: str
    outcomes: dict[str, Outcomes]
    # Commits whose outcomes were not seen here. Another build or an older suite may have given them.
    from_history: set[str] = field(default_factory=set)
    # Commits that branched off before an older fault was fixed, so that their failures prove nothing.
    excused: set[str] = field(default_factory=set)
    misses: int = 0

    def marked(self, mark: Mark) -> list[str]:
        return [commit for commit, x in self.outcomes.items() if self.regression.mark(x) == mark]

    def unlike_the_end(self) -> list[str]:
        return [x for x in self.marked("bad") if not self.regression.is_like_the_end(self.outcomes[x])]

    def narrowed(self, passed_over: Collection[str] = ()) -> _Range:
        """Leaves out a bad commit before a good one, and one on another line than the end's own fault."""
        worktree, bad, oldest = self.tester.worktree, set(self.marked("bad")), self.end
        cleared = [*self.marked("good"), *self.excused, *passed_over]
        for candidates in (bad.difference(self.unlike_the_end()), bad):
            oldest = next(x for x in reversed(worktree.between(cleared, oldest)) if x in candidates)
        return _Range(oldest, worktree.suspects(oldest, cleared))

    def edge(self, found: _Range) -> list[str]:
        """The commits just before a range, nearest first."""
        inside = [found.bad, *found.suspects]
        return [x for x in self.tester.worktree.parents(inside) if x not in inside]

    def next_commit(self) -> str | None:
        found = self.narrowed()
        if commit := self._divider(found):
            return commit
        edge, good = self.edge(found), self.marked("good")
        last_good = next((x for x in edge if x in good), None)
        if doubted := [x for x in (last_good, found.bad) if x in self.from_history]:
            return doubted[0]
        if not last_good:
            if untested := [x for x in edge if x not in self.outcomes]:
                return untested[0]
            self._excuse_heirs(edge)
            if found.bad in self.excused:
                return self.next_commit()
        # A fault that looks unlike the end's may have been fixed. A good commit would then lie where the
        # end's own fault begins.
        unlike = self.unlike_the_end()
        return self._divider(self.narrowed(unlike)) if found.bad in unlike else None

    def test(self, commit: str) -> None:
        try:
            outcomes = self.tester.run(commit, list(self.regression.at_bad))
            reason = next((f"{x.status}: {x.words}" for x in outcomes.values() if x.status != "passed"), "")
        except UntestableError as error:
            outcomes, reason = {}, str(error)
        mark = self.regression.mark(outcomes)
        self.say(commit, mark, f" ({reason})" if mark == "skipped" else "")
        self.misses = self.misses + 1 if mark == "skipped" else 0
        if commit in self.from_history:
            self.from_history.remove(commit)
            if mark == "skipped":
                return
            if mark != self.regression.mark(self.outcomes[commit]):
                _say("The history disagrees, so it is set aside.")
                self.outcomes = {key: x for key, x in self.outcomes.items() if key not in self.from_history}
                self.from_history, self.excused = set(), set()
        self.outcomes[commit] = outcomes

    def add_history(self, base: str) -> None:
        known = self.tester.history({name: x.device for name, x in self.regression.at_bad.items()})
        for commit in self.tester.worktree.between([base], self.end)[1:]:
            if self.regression.mark(known.get(commit, {})) != "skipped":
                self.outcomes[commit] = known[commit]
                self.from_history.add(commit)
        found = self.narrowed()
        for commit in (x for x in (*self.edge(found), found.bad) if x in self.from_history):
            self.say(commit, self.regression.mark(known[commit]), " (from the history)")

    def say(self, commit: str, mark: Mark, note: str) -> None:
        _say(f"{mark:8}{self.tester.worktree.describe(commit)}{note}")

    def _divider(self, found: _Range) -> str | None:
        untested = [x for x in found.suspects if x not in self.outcomes]
        return untested[int(self.misses * _GOLDEN_SHARE % 1 * len(untested))] if untested else None

    def _excuse_heirs(self, unproven: list[str]) -> None:
        """Excuses the commits that descend from these, but from no good commit that came since."""
        worktree = self.tester.worktree
        for commit in unproven:
            heirs = worktree.descendants(commit, self.end)
            if fixed := heirs.intersection(self.marked("good")):
                self.excused |= heirs.difference(fixed, *(worktree.descendants(x, self.end) for x in fixed))


def bisect(tester: Tester, good: str, bad: str, case: str | None) -> Json:
    worktree = tester.worktree
    # Only a commit before the bad one says that the fault came in between.
    base = worktree.merge_base(good, bad)
    if base is None or base == bad:
        raise InputError(
            "it must be older than --bad, in one history. A shallow clone may be too short", "--good"
        )
    end = "--bad"
    try:
        _say(f"Running --bad, {worktree.describe(bad)}")
        at_bad, end = tester.run_bad_end(bad, case), "--good"
        _say(f"Running {'--good' if base == good else 'the merge base as --good'}, {worktree.describe(base)}")
        at_good = tester.run(base, list(at_bad))
    except UntestableError as error:
        raise InputError(f"this commit gives no verdict: {error}", end) from None
    regression = regression_between(at_good, at_bad)
    _say(f"Looking for the commit that {regression.words(at_good, at_bad)}.")
    search = _Search(tester, regression, bad, {base: at_good, bad: at_bad})
    search.add_history(base)
    while commit := search.next_commit():
        search.test(commit)
    found, goods = search.narrowed(), search.marked("good")
    nearest = (x for x in (*search.edge(found), *worktree.between([base], found.bad), base) if x in goods)
    before, after = search.outcomes[last_good := next(nearest)], search.outcomes[found.bad]
    names = regression.bad_cases(after)
    tables = [(before[x].table, after[x].table) for x in names]
    return {
        "first_bad": None if found.suspects else found.bad,
        "last_good": last_good,
        "skipped": search.marked("skipped"),
        "suspects": [found.bad, *found.suspects],
        "cases": names,
        "other_cases": [x for x in regression.at_bad if x not in names],
        "case_changed": any(old and new and old != new for old, new in tables),
        "regression": regression.words(before, after),
    }


def _say(line: str) -> None:
    print(one_line(line), file=sys.stderr)

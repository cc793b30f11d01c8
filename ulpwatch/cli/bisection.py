"""Finds the commit that broke a case, or that made its error grow."""

import math
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import chdir, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from ulpwatch.cases.suite import Suite, read_suite
from ulpwatch.cases.sweep import sweep
from ulpwatch.cli.output import one_line
from ulpwatch.cli.runs import run_labels, run_locally, run_on_server
from ulpwatch.client.ci import detect
from ulpwatch.client.data_folder import default_data_folder
from ulpwatch.client.git import Checkout
from ulpwatch.client.http import Client, RefusedError
from ulpwatch.client.worktree import Worktree
from ulpwatch.errors import InputError, unknown
from ulpwatch.jsonable import Json
from ulpwatch.report.allowance import defined
from ulpwatch.report.summary import headline

Mark = Literal["good", "bad", "skipped"]
# Less growth than this may come from the order of a sum, which some kernels change from run to run.
_LEAST_GROWTH = 1.5
# After a skipped commit the next try lies this share further on, so that a broken stretch is soon left.
_GOLDEN_SHARE = 0.618
_HISTORY_READ = 5000


class Outcome(NamedTuple):
    """One case at one commit. `status` is a result's, or for an error its kind."""

    status: str
    stats: Json
    words: str = ""
    device: str = ""


# By the results' names.
Outcomes = Mapping[str, Outcome]


class _NoVerdictError(Exception):
    """The commit does not build, or its suite cannot be read."""


@dataclass(frozen=True)
class Server:
    url: str
    data: Path | None
    project: str
    # Steps on this branch's own line are filed under it.
    branch: str | None


@dataclass
class Tester:
    """Runs cases at any commit. `suite` is the user's file, and `place` its path in the repository."""

    worktree: Worktree
    suite: Path
    place: Path
    build: str | None
    device: str | None
    server: Server | None
    # Where the user stands, from the repository's root.
    folder: Path
    _history: dict[str, dict[str, Outcome]] = field(default_factory=dict)

    def run(self, commit: str, names: Collection[str] | None) -> Outcomes:
        """The outcomes of the cases with these names, or of all."""
        self.worktree.switch(commit)
        folder = self.worktree.root / self.folder
        folder.mkdir(parents=True, exist_ok=True)
        with chdir(folder):
            if self.build and (status := subprocess.call(self.build, shell=True, stdout=sys.stderr)):
                raise _NoVerdictError(f"the build ended with status {status}")
            try:
                suite = self._suite_with(names)
                results = self._results(suite, commit)
            except InputError as error:
                raise _NoVerdictError(str(error).replace(f"{self.worktree.root}/", "")) from None
        wanted = _point_names(suite, names)
        return {x["name"]: _outcome(x) for x in results if x["name"] in wanted}

    def _suite_with(self, names: Collection[str] | None) -> Suite:
        """The commit's own suite. If that lacks the cases, the user's, with the commit's files."""
        path = self.worktree.root / self.place
        if not path.is_file() or not _has_all(suite := read_suite(path), names):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Not through a link, which may lead out of the worktree.
            path.unlink(missing_ok=True)
            suite = read_suite(shutil.copyfile(self.suite, path))
        if not _has_all(suite, names):
            raise InputError(unknown("case", next(iter(names or ())), [x.name for x in suite.cases]))
        wanted = _point_names(suite, names)
        cases = [case for case in suite.cases if any(x.name in wanted for x in sweep(case))]
        used = {identifier for case in cases for identifier in case.upload_ids}
        return replace(
            suite, cases=cases, tensors={key: x for key, x in suite.tensors.items() if key in used}
        )

    def _results(self, suite: Suite, commit: str) -> list[Json]:
        if not (server := self.server):
            return list(run_locally(suite, self.device)["results"])
        is_on_branch = server.branch and commit in self.worktree.first_parents(server.branch)
        labels = run_labels({"project": server.project, "device": self.device}, None)
        # With no suite's name, since a server takes the cases that a whole suite lacks to be deleted.
        labels |= detect(self.worktree.root, commit, server.branch if is_on_branch else None)
        return list(run_on_server(suite, server.url, server.data, labels)["results"])

    def read_history(self, devices: Mapping[str, str]) -> None:
        """`devices` has each case's device, by the case's name."""
        if not (server := self.server):
            return
        with closing(Client(server.url, server.data or default_data_folder())) as client:
            for name, device in devices.items():
                query = {"case": name, "device": device, "branch": server.branch}
                try:
                    page = client.joined_pages(f"/projects/{server.project}/history", _HISTORY_READ, **query)
                except RefusedError as error:
                    if error.status != 404:
                        raise
                    continue
                for step in (
                    x for x in page["items"] if x["status"] in ("passed", "failed") and not x["flaky"]
                ):
                    self._history.setdefault(step["commit"], {})[name] = Outcome(
                        step["status"], step["stats"] or {}
                    )

    def known(self, commit: str) -> Outcomes:
        return self._history.get(commit, {})


def _point_names(suite: Suite, names: Collection[str] | None) -> set[str]:
    """A name is a case's, or that of one point of its sweep."""
    points = ((case.name, x.name) for case in suite.cases for x in sweep(case))
    return {point for case, point in points if names is None or case in names or point in names}


def _has_all(suite: Suite, names: Collection[str] | None) -> bool:
    return set(names or ()) <= {x.name for x in suite.cases} | _point_names(suite, None)


def _outcome(result: Json) -> Outcome:
    if report := result["report"]:
        return Outcome(result["status"], report["stats"], headline(report), result["device"])
    error = result["error"] or {"kind": result["status"], "message": result["note"] or ""}
    return Outcome(error["kind"], {}, error["message"].strip().partition("\n")[0], result["device"])


class Regression(NamedTuple):
    """What is wrong at the bad commit, and how to tell that at another."""

    names: list[str]
    words: str
    is_bad: Callable[[str, Outcome], bool]

    def mark(self, outcomes: Outcomes) -> Mark:
        found = {name: outcomes[name] for name in self.names if name in outcomes}
        if any(self.is_bad(*pair) for pair in found.items()):
            return "bad"
        is_good = len(found) == len(self.names) and all(x.status == "passed" for x in found.values())
        return "good" if is_good else "skipped"


def regression_between(good: Outcomes, bad: Outcomes) -> Regression:
    """The cases that broke or, if none did, the one whose error grew most."""
    passed = [name for name, x in good.items() if x.status == "passed" and name in bad]
    if broken := [name for name in passed if bad[name].status in ("failed", "crash", "timeout")]:
        # A crash says nothing of a wrong value, so it counts only where a crash is sought.
        return Regression(
            broken, f"broke {', '.join(broken)}", lambda name, x: x.status in ("failed", bad[name].status)
        )
    errors = (
        (after / before if before else math.inf, name, statistic, math.sqrt(before * after))
        for name in passed
        for statistic in ("rmse", "max_abs")
        if (before := defined(good[name].stats[statistic])) is not None
        and (after := defined(bad[name].stats.get(statistic)))
    )
    factor, name, statistic, middle = max(errors, default=(0.0, "", "", 0.0))
    if factor < _LEAST_GROWTH:
        raise InputError(_why_nothing_changed(good, bad))
    growth = f"{factor:.3g} times as large" if math.isfinite(factor) else "other than zero"
    words = f"made the error ({statistic}) of {name} {growth}"
    return Regression([name], words, lambda _, x: (defined(x.stats.get(statistic)) or 0) > middle)


def _why_nothing_changed(good: Outcomes, bad: Outcomes) -> str:
    for end, outcomes in (("--good", good), ("--bad", bad)):
        for name, outcome in outcomes.items():
            if outcome.status != "passed":
                state = "fails" if outcome.status == "failed" else f"has no verdict ({outcome.status})"
                return f"no case has got worse. {name} {state} at {end}: {outcome.words}"
    return f"every case passes at --bad too, and no error is {_LEAST_GROWTH} times as large as at --good"


def bisect(tester: Tester, good: str, bad: str, case: str | None) -> Json:
    worktree = tester.worktree
    base = worktree.merge_base(good, bad)
    if base is None or base == bad:
        raise InputError(
            "it must be older than --bad, in one history. A shallow clone may be too short", "--good"
        )
    # Only a commit before the bad one says that the fault came in between.
    at_bad = _run_end(tester, bad, [case] if case else None, "--bad")
    regression = regression_between(_run_end(tester, base, list(at_bad), "--good"), at_bad)
    _say(f"Looking for the commit that {regression.words}.")
    tester.read_history({name: at_bad[name].device for name in regression.names})
    goods, skipped, misses = [base], list[str](), 0
    while untested := [x for x in worktree.suspects(bad, goods) if x not in skipped]:
        known = next((x for x in untested if regression.mark(tester.known(x)) != "skipped"), None)
        commit = known or untested[int(misses * _GOLDEN_SHARE % 1 * len(untested))]
        try:
            outcomes = tester.known(commit) if known else tester.run(commit, regression.names)
            mark = regression.mark(outcomes)
            reason = next((f"{x.status}: {x.words}" for x in outcomes.values() if x.status != "passed"), "")
        except _NoVerdictError as error:
            mark, reason = "skipped", str(error)
        note = " (from the history)" if known else f" ({reason})" if mark == "skipped" else ""
        _say(f"{mark:8}{worktree.describe(commit)}{note}")
        misses = misses + 1 if mark == "skipped" else 0
        if mark == "skipped":
            skipped.append(commit)
        elif mark == "good":
            goods.append(commit)
        else:
            bad = commit
    hidden = worktree.suspects(bad, goods)
    culprit = Checkout(worktree.root).commit(bad)
    assert culprit
    nearest = (x for x in reversed(goods) if worktree.merge_base(x, bad) == x)
    return {
        "first_bad": None if hidden else bad,
        "last_good": next(nearest) if hidden else culprit.parents[0],
        "skipped": skipped,
        "suspects": [bad, *hidden],
        "cases": regression.names,
        "regression": regression.words,
    }


def _run_end(tester: Tester, commit: str, names: list[str] | None, option: str) -> Outcomes:
    _say(f"Running {option}, {tester.worktree.describe(commit)}")
    try:
        return tester.run(commit, names)
    except _NoVerdictError as error:
        raise InputError(f"this commit gives no verdict: {error}", option) from None


def _say(line: str) -> None:
    print(one_line(line), file=sys.stderr)

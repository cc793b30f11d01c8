"""A team's repository, made up at random, and a plain model that answers by walking its commit graph."""

import itertools
import random
from dataclasses import dataclass, field

BROKEN = ("crash", "failed")
MILDEST_FIRST = ("unchecked", "passed", *BROKEN)
UNFINISHED = ("queued", "cancelled", "infrastructure")


@dataclass(eq=False)
class Commit:
    number: int
    parents: list["Commit"]
    # What each case does there.
    cases: dict[str, str]

    def __repr__(self):
        return f"c{self.number}"

    def contains(self):
        found, pending = set(), [self]
        while pending:
            found.add(commit := pending.pop())
            pending += [parent for parent in commit.parents if parent not in found]
        return found


@dataclass(eq=False)
class Run:
    # Counts pushes, whenever their runs arrive.
    push: int
    commit: Commit
    branch: str
    device: str
    statuses: dict[str, str]
    replaces: list[Commit] = field(default_factory=list)
    rerun_of: "Run | None" = None


def merge_bases(first, second):
    common = first.contains() & second.contains()
    return common - {parent for commit in common for parent in commit.parents}


class Team:
    def __init__(self, seed):
        self._draw, self._numbers = random.Random(seed), itertools.count()
        self._tips = {"main": self._commit([], dict.fromkeys("abc", "passed"))}
        self._held = {}
        self._late, self._posted = [], []

    def runs(self, pushes):
        """In the order in which they arrive."""
        draw = self._draw
        yield self._run("main", "cpu")
        for _ in range(pushes):
            branch = draw.choice(["main", "main", "one", "two"])
            old = self._tips.setdefault(branch, draw.choice(list(self._tips.values())))
            self._tips[branch] = self._change(branch, old)
            if old not in self._tips[branch].contains():
                yield from self._post(self._late)
            for device, chance in (("cpu", 0.8), ("gpu", 0.25)):
                self._late += [self._run(branch, device)] if draw.random() < chance else []
            yield from self._post([run for run in self._late if draw.random() < 0.7])
            if self._posted and draw.random() < 0.15:
                old = draw.choice(self._posted)
                yield Run(old.push, old.commit, old.branch, old.device, self._statuses(old.commit), [], old)

    def _post(self, runs):
        for run in self._draw.sample(runs, len(runs)):
            self._late.remove(run)
            self._posted.append(run)
            yield run

    def _run(self, branch, device):
        tip = self._tips[branch]
        held = self._held.setdefault(branch, set())
        held |= tip.contains()
        lost = sorted(held - tip.contains(), key=repr)
        return Run(next(self._numbers), tip, branch, device, self._statuses(tip), lost)

    def _statuses(self, commit):
        draw = self._draw
        stop = draw.choice(UNFINISHED) if draw.random() < 0.2 else None
        return {name: stop if stop and draw.random() < 0.7 else x for name, x in commit.cases.items()}

    def _change(self, branch, tip):
        draw = self._draw
        others = [other for name, other in self._tips.items() if name != branch]
        other = draw.choice([self._tips["main"], *others] if branch != "main" else others or [tip])
        action = draw.choice(["edit"] * 4 + ["merge"] * 3 + ["squash", "rebase", "reset"])
        if action == "reset" and tip.parents:
            return tip.parents[0]
        if action == "edit" or other in tip.contains():
            return self._commit([tip], self._edited(tip.cases))
        if action == "merge" and tip in other.contains() and draw.random() < 0.7:
            return other
        base = min(merge_bases(tip, other), key=repr).cases
        names = sorted({*tip.cases, *other.cases})
        merged = {x: (other if other.cases.get(x) != base.get(x) else tip).cases.get(x) for x in names}
        parents = {"merge": [tip, other], "rebase": [other]}.get(action, [tip])
        return self._commit(parents, {name: status for name, status in merged.items() if status} or tip.cases)

    def _edited(self, cases):
        draw, cases = self._draw, dict(cases)
        name = draw.choice(sorted(cases))
        if draw.random() < 0.15:
            cases[f"case{next(self._numbers)}"] = cases.pop(name)
        elif draw.random() < 0.8:
            cases[name] = draw.choice(["passed"] * 4 + ["failed"] * 4 + ["crash", "unchecked"])
        return cases

    def _commit(self, parents, cases):
        return Commit(next(self._numbers), parents, cases)


class Model:
    """What follows from the runs that have arrived."""

    def __init__(self, runs):
        self.runs = runs

    def tip(self, branch):
        own = [run for run in self.runs if run.branch == branch and not run.rerun_of]
        return max(own, key=lambda run: run.push).commit

    def trunk(self):
        """At a merge, main came from the parent that has its latest push."""
        pushes = {run.commit for run in self.runs if run.branch == "main" and not self._is_lost(run)}

        def latest_push(commit):
            return max((each.number for each in commit.contains() & pushes), default=-1)

        path = [self.tip("main")]
        while path[-1].parents:
            path.append(max(path[-1].parents, key=latest_push))
        return path

    def _is_lost(self, run):
        later = self.runs[self.runs.index(run) :]
        return run.rerun_of or any(x.branch == run.branch and run.commit in x.replaces for x in later)

    def line(self, commit):
        """The first parents off the trunk, and then the trunk from the newest commit that is contained."""
        trunk, contained, own = self.trunk(), commit.contains(), []
        while commit not in trunk:
            own.append(commit)
            commit = commit.parents[0]
        return own + [each for each in trunk if each in contained]

    def past(self, line, name, device, counts=lambda run: True):
        """A case's states, newest first. It has none if its suite last ran without it."""
        of_job = [run for run in self.runs if run.device == device and counts(run)]
        tested = [runs for commit in line if (runs := [run for run in of_job if run.commit is commit])]
        for runs in tested if tested and name in tested[0][0].statuses else []:
            if finished := {run.statuses.get(name) for run in runs}.intersection(MILDEST_FIRST):
                yield max(finished, key=MILDEST_FIRST.index)

    def states(self, branch):
        line, cases = (
            self.line(self.tip(branch)),
            {(x, run.device) for run in self.runs for x in run.statuses},
        )
        return {case: state for case in cases if (state := next(self.past(line, *case), None))}

    def gate(self, run):
        """Of the run that arrived last: the failures that must be new, and those that may be."""
        failing = {name for name, status in run.statuses.items() if status in BROKEN}
        if run.branch == "main":
            lines, since = [self.line(run.commit)[1:]], set()
        else:
            bases = merge_bases(run.commit, self.tip("main"))
            lines = [self.line(base) for base in bases]
            since = {x for x in run.commit.contains() if bases & (x.contains() - {x})} - {run.commit}

        def counts(other):
            return other.branch == "main" or (run.branch != "main" and other.commit is not run.commit)

        def is_inherited(name, line):
            past = self.past(line, name, run.device, counts)
            return run.statuses[name] in itertools.takewhile(BROKEN.__contains__, past)

        new = {name for name in failing if not any(is_inherited(name, line) for line in lines)}
        passed_since = {
            x
            for each in self.runs
            if each.commit in since
            for x in each.statuses
            if each.statuses[x] == "passed"
        }
        return new, failing if lines[1:] else new | (
            failing & (passed_since | self._maybe_fixed(run, lines[0]))
        )

    def _maybe_fixed(self, run, line):
        """Those that passed on main, by any run, after their last result that the gate counts."""
        trunk, found = self.trunk(), set()
        for name in run.statuses:
            own = [x for x in self.runs if x.device == run.device and x.statuses.get(name) in MILDEST_FIRST]
            counted = [x for x in own if x.branch == "main" or run.branch != "main"]
            last = next((commit for commit in line if any(x.commit is commit for x in counted)), None)
            newer = [x for x in own if x.commit in trunk and last in x.commit.contains() - {x.commit}]
            is_untested = not line or last is not line[0]
            found |= {name} if is_untested and any(x.statuses[name] == "passed" for x in newer) else set()
        return found

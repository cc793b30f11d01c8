"""Builds any commit in a worktree and runs a suite's cases there, for `ulpwatch bisect`."""

import subprocess
import sys
from collections.abc import Collection, Mapping
from contextlib import chdir, closing
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ulpwatch.cases.suite import Suite, SuiteReader, read_document
from ulpwatch.cases.sweep import sweep
from ulpwatch.cli.runs import run_labels, run_locally, run_on_server
from ulpwatch.client.ci import detect
from ulpwatch.client.git import Checkout
from ulpwatch.client.http import Client, RefusedError
from ulpwatch.client.worktree import Worktree, environment
from ulpwatch.errors import InputError, unknown
from ulpwatch.jsonable import Json
from ulpwatch.report.summary import headline

_HISTORY_READ = 5000


class Outcome(NamedTuple):
    """One case at one commit. `status` is a result's, or for an error its kind."""

    status: str
    stats: Json
    words: str = ""
    device: str = ""
    # The case as the suite gave it.
    table: Json | None = None


# By the results' names.
Outcomes = Mapping[str, Outcome]


class UntestableError(Exception):
    """The commit does not build, or its suite cannot be read."""


@dataclass(frozen=True)
class Server:
    url: str
    data: Path
    project: str
    # Steps on this branch's own line are filed under it.
    branch: str | None


@dataclass
class Tester:
    """`suite` is the user's file, and `folder` is where they stand, from the repository's root."""

    worktree: Worktree
    suite: Path
    build: str | None
    device: str | None
    server: Server | None
    folder: Path
    # The cases as they were run at the bad end. They stand in at a commit that lacks them.
    _stand_ins: list[Json] = field(default_factory=list)
    _in_history: set[str] = field(default_factory=set)

    def run_bad_end(self, commit: str, name: str | None) -> Outcomes:
        """Runs one case or point, or all. The user's suite supplies those that the commit's lacks."""
        own, users = self._build(commit), _tables(self.suite)
        names = [name] if name else None
        outcomes = self._run(commit, own, names, is_own=True)
        if not (name and outcomes):
            had = set() if name else {table["name"] for table in own}
            added = [table for table in users if table["name"] not in had]
            outcomes |= self._run(commit, added, names, is_own=False)
        if not outcomes:
            known = dict.fromkeys(table["name"] for table in (*own, *users))
            raise InputError(unknown("case", name, known) if name else f"{self.suite} has no cases")
        used = [x.table for x in outcomes.values()]
        self._stand_ins = [table for table in (*own, *users) if any(table is x for x in used)]
        return outcomes

    def run(self, commit: str, names: Collection[str]) -> Outcomes:
        """Runs some of the points that the bad end had."""
        outcomes = self._run(commit, self._build(commit), names, is_own=True)
        lacking = [name for name in names if not any(_is_part(name, x) for x in outcomes)]
        return outcomes | self._run(commit, self._stand_ins, lacking, is_own=False)

    def history(self, devices: Mapping[str, str]) -> dict[str, dict[str, Outcome]]:
        """The server's verdicts by commit. `devices` has each case's device, by the case's name."""
        found: dict[str, dict[str, Outcome]] = {}
        if not (server := self.server):
            return found
        with closing(Client(server.url, server.data)) as client:
            for name, device in devices.items():
                query = {"case": name, "device": device, "branch": server.branch}
                try:
                    page = client.joined_pages(f"/projects/{server.project}/history", _HISTORY_READ, **query)
                except RefusedError as error:
                    if error.status != 404:
                        raise
                    continue
                for x in page["items"]:
                    self._in_history.add(name)
                    if not x["flaky"]:
                        found.setdefault(x["commit"], {})[name] = Outcome(x["status"], x["stats"] or {})
        return found

    @property
    def _place(self) -> Path:
        return self.worktree.root / self.suite.relative_to(self.worktree.repository)

    def _build(self, commit: str) -> list[Json]:
        """Returns the commit's own cases."""
        self.worktree.switch(commit)
        folder = self.worktree.root / self.folder
        folder.mkdir(parents=True, exist_ok=True)
        if self.build and (
            status := subprocess.call(
                self.build, shell=True, cwd=folder, env=environment(), stdout=sys.stderr
            )
        ):
            raise UntestableError(f"the build ended with status {status}")
        return _tables(self._place) if self._place.is_file() else []

    def _run(
        self, commit: str, tables: list[Json], names: Collection[str] | None, is_own: bool
    ) -> dict[str, Outcome]:
        """A case that cannot be read, as before its kernel was written, does not stop the others."""
        outcomes, table_of, readable = dict[str, Outcome](), dict[str, Json](), list[Suite]()
        # In the suite's own place, since the cases' paths start there.
        self._place.parent.mkdir(parents=True, exist_ok=True)
        reader = SuiteReader(self._place)
        for table in tables:
            if names is not None and not any(_is_part(name, table["name"]) for name in names):
                continue
            try:
                suite = reader.read({"cases": [deepcopy(table)]})
            except InputError as error:
                outcomes[table["name"]] = Outcome("input", {}, self._shortened(error), table=table)
                continue
            points = [x.name for case in suite.cases for x in sweep(case)] + [x.name for x in suite.unpaired]
            if wanted := [x for x in points if names is None or x in names or table["name"] in names]:
                table_of |= dict.fromkeys(wanted, table)
                readable.append(suite)
        if not readable:
            return outcomes
        # As with `ulpwatch run`, a case that is being added to a tracked suite stays out of the history.
        is_filed = (
            is_own
            or table_of.keys() <= self._in_history
            or not Checkout(self.suite.parent).tracked_name(self.suite.name)
        )
        try:
            with chdir(self.worktree.root / self.folder):
                results = self._results(Suite.joined(readable), commit if is_filed else None)
        except InputError as error:
            words = self._shortened(error)
            return outcomes | {name: Outcome("input", {}, words, table=x) for name, x in table_of.items()}
        return outcomes | {
            x["name"]: _outcome(x, table_of[x["name"]]) for x in results if x["name"] in table_of
        }

    def _shortened(self, error: InputError) -> str:
        return str(error).replace(f"{self.worktree.root}/", "").removeprefix("cases[0].")

    def _results(self, suite: Suite, commit: str | None) -> list[Json]:
        if not (server := self.server):
            return list(run_locally(suite, self.device)["results"])
        labels = run_labels({"project": server.project, "device": self.device}, None)
        if commit:
            is_on_branch = server.branch and commit in self.worktree.first_parents(server.branch)
            # With no suite's name, since a server takes the cases that a whole suite lacks to be deleted.
            labels |= detect(self.worktree.root, commit, server.branch if is_on_branch else None)
        return list(run_on_server(suite, server.url, server.data, labels)["results"])


def _tables(suite: Path) -> list[Json]:
    try:
        tables = read_document(suite).get("cases", [])
    except InputError as error:
        raise UntestableError(str(error).replace(str(suite), suite.name)) from None
    if not (
        isinstance(tables, list)
        and all(isinstance(x, dict) and isinstance(x.get("name"), str) for x in tables)
    ):
        raise UntestableError(f"{suite.name} needs a list of `cases`, each with a `name`")
    return tables


def _is_part(name: str, case: str) -> bool:
    """Whether this may name the case, or one point of its sweep."""
    return name == case or name.startswith(f"{case}[")


def _outcome(result: Json, table: Json) -> Outcome:
    if report := result["report"]:
        return Outcome(result["status"], report["stats"], headline(report), result["device"], table)
    error = result["error"] or {"kind": result["status"], "message": result["note"] or ""}
    return Outcome(error["kind"], {}, error["message"].strip().partition("\n")[0], result["device"], table)

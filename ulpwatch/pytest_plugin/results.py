"""Gathers a session's comparisons and test outcomes, from every process, into the cases of a run."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from json import dumps, loads  # by name, since a test's patches last until its teardown

from ulpwatch.assertions.audit import audit_of_suite
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_NAME_LENGTH

_TOLERATED = {
    "code": "tolerated",
    "message": "pytest did not fail for this: the test caught or ignored the failure.",
}


@dataclass(frozen=True)
class _Entry:
    case: Json
    status: str
    # The node id of the test during which it was made.
    test: str | None


class SessionResults:
    """The comparisons and test outcomes of a session, from every process."""

    def __init__(self) -> None:
        self._own: list[_Entry] = []
        self._shared: dict[str, _Entry] = {}
        self._failures: dict[str, str] = {}
        self._with_mismatch: set[str | None] = set()
        # Tests marked xfail that did fail, with the reason and the traceback.
        self._xfailed: dict[str, tuple[str, str]] = {}
        self._passed: set[str] = set()
        self._counts: dict[tuple[str, str], int] = {}
        self._audits: dict[str, Json] = {}

    def add(self, carried: str | None, test: str | None = None) -> None:
        """Adds what `Recorder.take` returned. Identical repeats of a shared case count once."""
        if carried is None:
            return
        taken = loads(carried)
        # These are running totals, so that a fixture that every worker repeats counts once.
        for owner, counts in taken["counts"].items():
            for status, count in counts.items():
                self._counts[owner, status] = max(count, self._counts.get((owner, status), 0))
        if test is not None and taken["audit"]:
            self._audits[test] = taken["audit"]
        for entry in taken["cases"]:
            case, status = entry["case"], entry["status"]
            if status == "failed":
                self._with_mismatch.add(test)
            if entry["shared"]:
                identity = dumps([case["name"], case["digests"], _checks(case), status])
                self._shared.setdefault(identity, _Entry(case, status, None))
            else:
                self._own.append(_Entry(case, status, test))

    def counts(self) -> Counter[str]:
        """The number of comparisons with each status."""
        totals: Counter[str] = Counter()
        for (_, status), count in self._counts.items():
            totals[status] += count
        return totals

    def audit(self) -> Json:
        """Of the tests that passed. Any other may have stopped before its strongest assertion."""
        passed = self._passed - self._failures.keys() - self._xfailed.keys()
        return audit_of_suite({_label(test): x for test, x in self._audits.items() if test in passed})

    def add_failure(self, test: str, message: str) -> None:
        self._failures.setdefault(test, message)

    def add_expected_failure(self, test: str, reason: str, message: str) -> None:
        self._xfailed.setdefault(test, (_label(f"xfail: {reason}" if reason else "xfail"), message))

    def add_pass(self, test: str) -> None:
        self._passed.add(test)

    def cases(self) -> list[Json]:
        """The run's cases, in the same order however the tests were spread over workers."""
        # Imported here, because it loads NumPy, which a suite may need to load itself.
        from ulpwatch.client.reporting import case_without_report

        entries = [self._shared[identity] for identity in sorted(self._shared)]
        entries += sorted(self._own, key=lambda entry: entry.test or "")
        cases = [self._annotated(entry) for entry in entries]
        last = {case["name"]: number for number, case in enumerate(cases)}
        errors = {
            test: {**case_without_report("error", message), "known": reason}
            for test, (reason, message) in self._xfailed.items()
            if test in last
        }
        # Without these, a test that never reached its comparison would leave a run that passed.
        errors |= {test: case_without_report("error", message) for test, message in self._failures.items()}
        for test in sorted(errors.keys() - self._with_mismatch):
            # It takes the place of the test's first comparison, so that the test has one history.
            number = last.get(test, len(cases))
            cases[number : number + 1] = [{"name": test, **errors[test]}]
        seen: Counter[str] = Counter()
        return [{**case, "name": _unique_name(case["name"], seen)} for case in cases]

    def outcomes(self) -> dict[str, str]:
        """The tests that passed or xfailed. One that compares nothing may still end an earlier failure."""
        outcomes = dict.fromkeys(self._passed, "passed") | dict.fromkeys(self._xfailed, "xfailed")
        return {_label(test): outcomes[test] for test in sorted(outcomes.keys() - self._failures.keys())}

    def _annotated(self, entry: _Entry) -> Json:
        """Marks a failed comparison whose test did not fail: as known if it xfailed, else by a warning."""
        case, test = entry.case, entry.test
        if entry.status != "failed" or test is None or test in self._failures:
            return case
        if test in self._xfailed:
            return {**case, "known": self._xfailed[test][0]}
        report = case.get("report")
        return (
            {**case, "report": {**report, "warnings": [*report["warnings"], _TOLERATED]}} if report else case
        )


def _checks(case: Json) -> list[object]:
    return [[check["rule"], check["params"]] for check in case.get("report", {}).get("checks", [])]


def _unique_name(wanted: str, seen: Counter[str]) -> str:
    name = _label(wanted)
    while seen[name]:
        seen[_label(wanted)] += 1
        name = _label(f"{wanted} #repeat {seen[_label(wanted)]}")
    seen[name] += 1
    return name


def _label(name: str) -> str:
    """One printable line. A long one keeps its start and its end, around a hash of the whole."""
    if not name.isprintable():
        name = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
    if len(name) <= MAX_NAME_LENGTH:
        return name
    middle = f"~{hashlib.sha256(name.encode()).hexdigest()[:12]}~"
    return name[: MAX_NAME_LENGTH - len(middle) - 40] + middle + name[-40:]

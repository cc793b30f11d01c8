"""The half of the plugin that runs beside the tests: it turns comparisons into cases, and names them."""

import re
import threading
import unittest
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from json import dumps  # by name, since a test's patches last until its teardown
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from ulpwatch.assertions.interception import Site, intercepting, when_imported
from ulpwatch.assertions.log import Assertion, AssertionLog
from ulpwatch.jsonable import Json
from ulpwatch.pytest_plugin import MARKER, wants_results

if TYPE_CHECKING:
    from ulpwatch.api import Comparison
    from ulpwatch.assertions.reports import Judge
    from ulpwatch.client.reporting import Reporter

# Cases reach the main process as JSON text under this name, on a test's report or in a worker's output.
CASES_KEY = "ulpwatch_cases"
DESELECTED_KEY = "ulpwatch_deselected"
SESSION = "pytest session"
_EVIDENCE_BYTES = 2**23
_EXPECTED_FAILURE = "The comparison did not pass, as the test expects."
_DIAGNOSES_SHOWN = 3


@dataclass(eq=False)
class _Owner:
    """The test, fixture or module that names a comparison. Every xdist worker repeats a `shared` one."""

    name: str
    shared: bool = False
    ignored: bool = False
    results: int = 0
    # Its comparisons by status, apart from the passes that `log` counts.
    counts: Counter[str] = field(default_factory=Counter)
    log: AssertionLog | None = None


@dataclass(eq=False)
class _OwnComparison:
    """A call of one of ulpwatch's own functions. It has a case if the session writes results."""

    status: str
    case: Json | None
    expected_to_fail: bool = False


@dataclass(eq=False)
class _Pending:
    """A comparison that has yet to be named."""

    owner: _Owner
    in_test_thread: bool
    record: "Assertion | _OwnComparison"


def plain_node_id(node_id: str) -> str:
    """A node id without the group that `--dist loadgroup` appends."""
    return re.sub(r"(::.*)@[^\]@]*$", r"\1", node_id) if "@" in node_id else node_id


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._wants_results = config, wants_results(config)
        self._root = str(config.rootpath)
        self._owners = [_Owner(SESSION, shared=True)]
        self._test_thread = threading.current_thread()
        self._lock = threading.Lock()
        self.deselected = False
        self._pending: list[_Pending] = []
        # The owners that have compared something since the last report.
        self._active: set[_Owner] = set()
        # For each open `raises` block, the comparisons in it that did not pass.
        self._open_raises_blocks: dict[int, list[Assertion | _OwnComparison]] = {}
        self._undo = ExitStack()
        config.add_cleanup(self._undo.close)
        self._undo.enter_context(intercepting(self._hear))
        self._undo.enter_context(when_imported("ulpwatch.api", self._start_observing))
        patches = self._undo.enter_context(pytest.MonkeyPatch.context())
        for block in (pytest.raises(AssertionError), unittest.TestCase().assertRaises(AssertionError)):  # noqa: PT027
            self._patch_raises(type(block), patches)

    @cached_property
    def _reporter(self) -> "Reporter":
        # The library is imported late, and by a session with only a summary not at all unless a test fails.
        from ulpwatch.client.reporting import Reporter

        workers = getattr(self._config, "workerinput", {}).get("workercount", 1)
        return Reporter(_EVIDENCE_BYTES // workers if self._config.getoption("ulpwatch_server") else None)

    @cached_property
    def _judge(self) -> "Judge":
        from ulpwatch.assertions.reports import Judge

        return Judge(self._reporter)

    def _start_observing(self, api: ModuleType) -> None:
        api.OBSERVERS.append(self._observe)
        self._undo.callback(api.OBSERVERS.remove, self._observe)

    def _patch_raises(self, kind: Any, patches: pytest.MonkeyPatch) -> None:
        """Patches a `raises` block, for which pytest has no hook, so that a failure it catches passes."""
        enter, leave = kind.__enter__, kind.__exit__

        def entered(block: object) -> object:
            self._open_raises_blocks[id(block)] = []
            return enter(block)

        def left(block: object, raised: object, error: object, traceback: object) -> object:
            __tracebackhide__ = True
            failures = self._open_raises_blocks.pop(id(block), [])
            caught = leave(block, raised, error, traceback)
            for failure in failures if caught and isinstance(error, AssertionError) else ():
                failure.expected_to_fail = True
            return caught

        patches.setattr(kind, "__enter__", entered)
        patches.setattr(kind, "__exit__", left)

    def _observe(self, comparison: "Comparison") -> None:
        """Records a call of one of ulpwatch's own functions."""
        owner, report = self._owners[-1], comparison.report
        if owner.ignored:
            return
        log = self._log_of(owner)
        record = _OwnComparison(
            report.status, self._reporter.case_of(comparison) if self._wants_results else None
        )
        self._add(owner, record)
        if report.passed:
            # The audit must not change the test's outcome.
            with suppress(Exception):
                log.audit_comparison(comparison)
        else:
            self._note_failure(record)

    def _hear(
        self, site: Site, args: Sequence[Any], kwargs: dict[str, Any], error: AssertionError | None
    ) -> None:
        """Records a call of another library's assertion."""
        owner = self._owners[-1]
        if not owner.ignored and (failure := self._log_of(owner).add(site, args, kwargs, error)):
            self._note_failure(failure)

    def _note_failure(self, failure: Assertion | _OwnComparison) -> None:
        for failures in list(self._open_raises_blocks.values()):
            failures.append(failure)

    def _log_of(self, owner: _Owner) -> AssertionLog:
        if owner in self._active and owner.log:
            return owner.log
        with self._lock:
            self._active.add(owner)
            if owner.log is None:
                owner.log = AssertionLog(partial(self._add, owner), self._case_of, self._wants_results)
            return owner.log

    def _add(self, owner: _Owner, record: Assertion | _OwnComparison) -> None:
        with self._lock:
            self._pending.append(_Pending(owner, threading.current_thread() is self._test_thread, record))

    def take(self, report: pytest.TestReport | None = None) -> str | None:
        """Removes and returns, as JSON, what was recorded since the last call. Diagnoses a failure."""
        if not (self._active or self._pending):
            return None
        with self._lock:
            pending, self._pending, active, self._active = self._pending, [], self._active, set()
        logs = {owner: owner.log for owner in active | {entry.owner for entry in pending} if owner.log}
        for log in logs.values():
            log.release()
        for entry in pending:
            if entry.record.expected_to_fail:
                entry.owner.counts["failed as expected"] += 1
            elif isinstance(entry.record, _OwnComparison) or not entry.record.passed:
                entry.owner.counts[entry.record.status] += 1
        if report is not None and report.failed:
            # The test may have left the process unable to import it, and must still be reported.
            with suppress(Exception):
                self._add_diagnosis(report, [entry.record for entry in pending])
        test = next((log for owner, log in logs.items() if owner in self._owners[1:2]), None)
        return dumps(
            {
                "cases": list(self._named_cases(pending)) if self._wants_results else [],
                "counts": {
                    x.name: {**x.counts, "passed": x.counts["passed"] + log.passes} for x, log in logs.items()
                },
                "audit": test and test.audit(self._root),
            }
        )

    def _named_cases(self, pending: list[_Pending]) -> Iterator[Json]:
        cases = [(entry, self._case_of(entry.record)) for entry in pending]
        # Other threads finish in any order, so their comparisons are numbered by their digests.
        cases.sort(key=lambda each: "" if each[0].in_test_thread else dumps(each[1]["digests"]))
        for entry, case in cases:
            owner = entry.owner
            owner.results += 1
            name = owner.name if owner.results == 1 else f"{owner.name} #{owner.results}"
            status = case.get("report", case)["status"]
            yield {"case": {"name": name, **case}, "status": status, "shared": owner.shared}

    def _case_of(self, record: Assertion | _OwnComparison) -> Json:
        if record.expected_to_fail:
            return {
                "status": "passed",
                "message": _EXPECTED_FAILURE,
                "digests": (record.case or {}).get("digests", {}),
            }
        return self._judge.case_of(record) if isinstance(record, Assertion) else record.case or {}

    def _add_diagnosis(self, report: pytest.TestReport, records: list[Assertion | _OwnComparison]) -> None:
        """Adds it after the traceback. The error of one of ulpwatch's own assertions has it already."""
        failures = [x for x in records if isinstance(x, Assertion) and not (x.passed or x.expected_to_fail)]
        if not failures:
            return
        from ulpwatch.report.summary import summarise

        texts = [
            f"{failure.site.location(self._root)}: {failure.site.assertion}, {summarise(case['report'])}"
            for failure in failures[-_DIAGNOSES_SHOWN:]
            if "report" in (case := self._judge.case_of(failure))
        ]
        if texts and (add_section := getattr(report.longrepr, "addsection", None)):
            add_section("ulpwatch diagnosis", "\n".join(texts))
        elif texts:
            report.sections.append(("ulpwatch diagnosis", "\n".join(texts)))

    @contextmanager
    def _owned_by(self, owner: _Owner) -> Iterator[None]:
        self._owners.append(owner)
        try:
            yield
        finally:
            self._leave(owner)

    def _leave(self, owner: _Owner) -> None:
        self._owners = [other for other in self._owners if other is not owner]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        with self._owned_by(_Owner(collector.nodeid or SESSION, shared=True)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        # Each attempt at a test begins here, and counts from one.
        self._test_thread = threading.current_thread()
        self._owners[1:] = [_Owner(plain_node_id(item.nodeid), ignored=bool(item.get_closest_marker(MARKER)))]
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        """Names a fixture's comparisons after the fixture, and not after the test that first needs it."""
        shared = request.scope != "function"
        place = plain_node_id(request.node.nodeid) or fixturedef.baseid or SESSION
        param = f"[{request.param_index}]" if shared and hasattr(request, "param") else ""
        ignored = bool(request.node.get_closest_marker(MARKER))
        owner = _Owner(f"{place}::{fixturedef.argname}{param}", shared, ignored)
        # Finalizers run in reverse order, so these two enclose the fixture's own teardown.
        request.addfinalizer(lambda: self._leave(owner))
        try:
            with self._owned_by(owner):
                return (yield)
        finally:
            request.addfinalizer(lambda: self._owners.append(owner))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # What a test has patched stays so until its teardown, so only a failure is judged before that.
        if (report.when == "teardown" or report.failed) and (taken := self.take(report)):
            setattr(report, CASES_KEY, taken)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        # Now the suite has made its own imports, and no test has yet patched what an import needs.
        if self._wants_results:
            import_module("ulpwatch.assertions.reports")

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected |= bool(items)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput |= {CASES_KEY: self.take(), DESELECTED_KEY: self.deselected}

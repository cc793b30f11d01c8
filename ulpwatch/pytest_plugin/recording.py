"""The half of the plugin that runs beside the tests: it turns comparisons into cases, and names them."""

import json
import re
import threading
import unittest
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from ulpwatch.api import OBSERVERS, Comparison
from ulpwatch.client.reporting import Reporter, case_without_report
from ulpwatch.jsonable import Json
from ulpwatch.pytest_plugin import MARKER

# Cases reach the main process as JSON text under this name, on a test's report or in a worker's output.
CASES_KEY = "ulpwatch_cases"
DESELECTED_KEY = "ulpwatch_deselected"
SESSION = "pytest session"
_EVIDENCE_BYTES = 2**23
_EXPECTED_FAILURE = "The comparison did not pass, as the test expects."


@dataclass(eq=False)
class _Owner:
    """The test, fixture or module that names a comparison. Every xdist worker repeats a `shared` one."""

    name: str
    shared: bool = False
    ignored: bool = False
    comparisons: int = 0


def plain_node_id(node_id: str) -> str:
    """A node id without the group that `--dist loadgroup` appends."""
    return re.sub(r"(::.*)@[^\]@]*$", r"\1", node_id)


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        self._reporter = Reporter(_EVIDENCE_BYTES // workers)
        self._owners = [_Owner(SESSION, shared=True)]
        self._test_thread = threading.current_thread()
        self._lock = threading.Lock()
        self.deselected = False
        self._pending: list[tuple[str, _Owner, Json]] = []
        OBSERVERS.append(self._observe)
        config.add_cleanup(lambda: OBSERVERS.remove(self._observe))
        # For each open `raises` block, the cases in it that did not pass.
        self._open_raises_blocks: dict[int, list[Json]] = {}
        patches = pytest.MonkeyPatch()
        config.add_cleanup(patches.undo)
        for block in (pytest.raises(AssertionError), unittest.TestCase().assertRaises(AssertionError)):  # noqa: PT027
            self._patch_raises(type(block), patches)

    def _patch_raises(self, kind: Any, patches: pytest.MonkeyPatch) -> None:
        """Patches a `raises` block, for which pytest has no hook, so that a failure it catches passes."""
        enter, leave = kind.__enter__, kind.__exit__

        def entered(block: object) -> object:
            self._open_raises_blocks[id(block)] = []
            return enter(block)

        def left(block: object, raised: object, error: object, traceback: object) -> object:
            __tracebackhide__ = True
            cases = self._open_raises_blocks.pop(id(block), [])
            caught = leave(block, raised, error, traceback)
            for case in cases if caught and isinstance(error, AssertionError) else ():
                digests = case["digests"]
                case.clear()
                case.update(case_without_report("passed", _EXPECTED_FAILURE), digests=digests)
            return caught

        patches.setattr(kind, "__enter__", entered)
        patches.setattr(kind, "__exit__", left)

    def _observe(self, comparison: Comparison) -> None:
        owner = self._owners[-1]
        if owner.ignored:
            return
        case = self._reporter.case_of(comparison)
        # Other threads finish in any order, so their comparisons are numbered by their digests.
        order = "" if threading.current_thread() is self._test_thread else json.dumps(case["digests"])
        with self._lock:
            self._pending.append((order, owner, case))
        for cases in () if comparison.report.passed else list(self._open_raises_blocks.values()):
            cases.append(case)

    def take(self) -> str:
        """Removes and returns, as JSON, the cases recorded since the last call."""
        with self._lock:
            pending, self._pending = self._pending, []
        entries = []
        for _, owner, case in sorted(pending, key=lambda entry: entry[0]):
            owner.comparisons += 1
            name = owner.name if owner.comparisons == 1 else f"{owner.name} #{owner.comparisons}"
            entries.append({"case": {"name": name, **case}, "shared": owner.shared})
        return json.dumps(entries)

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
        setattr(report, CASES_KEY, self.take())
        return report

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected |= bool(items)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput |= {CASES_KEY: self.take(), DESELECTED_KEY: self.deselected}

"""The half of the plugin that runs in the main process: it follows the tests, and writes the outputs."""

import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from ulpwatch.assertions.audit import audit_headline, describe_line, describe_test, shortlist
from ulpwatch.jsonable import Json
from ulpwatch.pytest_plugin import MARKER, path_option, wants_results
from ulpwatch.pytest_plugin.recording import CASES_KEY, DESELECTED_KEY, SESSION, Recorder, plain_node_id
from ulpwatch.pytest_plugin.results import SessionResults

_RAN_TO_THE_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_TRACEBACK_LENGTH = 4000
_TESTS_SHOWN = 10


class Session:
    def __init__(self, config: pytest.Config, recorder: Recorder) -> None:
        self._config, self._recorder, self._results = config, recorder, SessionResults()
        self._json_file = path_option(config, "json")
        self._is_whole = True
        self._lines: list[str] = []
        self._poster = None
        if self._json_file and self._json_file.is_dir():
            raise pytest.UsageError(f"--ulpwatch-json: {self._json_file} is a folder")
        if config.getoption("ulpwatch_server"):
            from ulpwatch.pytest_plugin.posting import Poster

            self._poster = Poster(config)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = plain_node_id(report.nodeid)
        self._results.add(vars(report).pop(CASES_KEY, None), test)
        if report.when == "setup" and self._poster:
            # The test's folders, module and class were collected. xdist reports only failed collections.
            for end in re.finditer("/|::", test.partition("[")[0]):
                self._results.add_pass(test[: end.start()])
        if MARKER in report.keywords:
            return
        # A plugin that reruns failures reports them with an outcome of its own.
        if report.failed or str(report.outcome) == "rerun":
            self._results.add_failure(test, _failure_text(report))
        elif report.skipped and hasattr(report, "wasxfail"):
            self._results.add_expected_failure(
                test, report.wasxfail.removeprefix("reason: "), _failure_text(report)
            )
        elif report.passed and report.when == "call":
            self._results.add_pass(test)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._is_whole = False
            self._results.add_failure(report.nodeid or SESSION, _failure_text(report))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._is_whole = False
        self._results.add_failure(SESSION, f"The session stopped before its end. {excinfo.exconly()}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        self._results.add(output.pop(CASES_KEY, None))
        self._recorder.deselected |= output.get(DESELECTED_KEY, True)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None, object, object]:
        """Writes the outputs, after the last fixture's teardown and before the terminal's summary."""
        if exitstatus not in _RAN_TO_THE_END:
            self._results.add_failure(SESSION, f"pytest ended with exit status {int(exitstatus)}.")
        try:
            return (yield)
        finally:
            self._results.add(self._recorder.take())
            self._results.add_pass(SESSION)
            audit = self._results.audit()
            self._lines += _summary(self._results, audit, in_full=self._config.get_verbosity() > 0)
            cases = self._results.cases() if wants_results(self._config) else []
            if self._json_file:
                self._lines.append(_write_json(self._json_file, cases, audit))
            if self._poster:
                is_whole = self._is_whole and exitstatus in _RAN_TO_THE_END and not self._recorder.deselected
                self._lines += self._poster.post(cases, self._results.outcomes(), audit, is_whole)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("ulpwatch")
        for line in self._lines:
            terminalreporter.line("".join(letter if letter.isprintable() else " " for letter in line))


def _summary(results: SessionResults, audit: Json, in_full: bool) -> Iterator[str]:
    counts = results.counts()
    if not (total := counts.total()):
        yield "No assertion of numpy.testing, torch.testing, triton.testing or ulpwatch was called."
        return
    statuses = ("passed", "failed", "failed as expected", "unchecked")
    listed = ", ".join(f"{counts[status]:,} {status}" for status in statuses if counts[status])
    yield f"{total:,} comparison{'s' * (total > 1)}: {listed}."
    if audit["audited"]:
        yield audit_headline(audit)
    shown = audit["tests"] if in_full else shortlist(audit["tests"], _TESTS_SHOWN)
    for rank, test in enumerate(shown, 1):
        yield f"{rank:>3}. {test['name']}: {describe_test(test)}"
        for line in test["lines"] if in_full else test["lines"][:1]:
            yield from (f"       {text}" for text in describe_line(line, test))
    if more := audit["weak"] - len(shown):
        yield f"And {more:,} more, which -v or --ulpwatch-json lists."


def _write_json(path: Path, cases: list[Json], audit: Json) -> str:
    results = [
        {
            "name": case["name"],
            "status": case.get("report", case)["status"],
            "report": case.get("report"),
            **{key: case[key] for key in ("message", "known") if key in case},
        }
        for case in cases
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"results": results, "audit": audit}), encoding="utf-8")
    except OSError as error:
        return f"Cannot write {path}: {error.strerror}"
    return f"Wrote {len(results):,} result{'s' * (len(results) != 1)} to {path}"


def _failure_text(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    text = report.longreprtext[-_TRACEBACK_LENGTH:]
    return f"{crash.message[:_TRACEBACK_LENGTH]}\n\n{text}" if crash else text

"""The half of the plugin that runs in the main process: it gathers the cases, and posts or saves them."""

import hashlib
import json
import os
import re
import shlex
import tempfile
import uuid
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from ulpwatch.cases.schema import RunLabels
from ulpwatch.client.ci import detect
from ulpwatch.client.data_folder import default_data_folder
from ulpwatch.client.http import IDEMPOTENCY_KEY, Client
from ulpwatch.client.reporting import case_without_report, split_into_runs, status_of
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.pytest_plugin import MARKER
from ulpwatch.pytest_plugin.recording import CASES_KEY, DESELECTED_KEY, SESSION, Recorder, plain_node_id

_TOLERATED = {
    "code": "tolerated",
    "message": "pytest did not fail for this: the test caught or ignored the failure.",
}

_RAN_TO_THE_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_TRACEBACK_LENGTH = 4000
# With one of these options, tests may be absent though none was deselected.
_MAY_OMIT_TESTS = ("lf", "stepwise", "ignore", "ignore_glob", "maxfail")


class Poster:
    def __init__(self, config: pytest.Config, recorder: Recorder) -> None:
        self._recorder, self._results = recorder, SessionResults()
        self._server: str = config.getoption("ulpwatch_server")
        # Read now, because a test may change the working folder, the environment or the checkout.
        self._run_labels = _run_labels(config)
        self._suite = _suite_name(config)
        self._data = _folder_option(config, "data")
        self._save_in = _folder_option(config, "save") or config.rootpath
        self._lines: list[str] = []
        self._client: Client | Exception
        try:
            self._client = Client(self._server, self._data or default_data_folder())
            config.add_cleanup(self._client.close)
        # Reported at the end, since the tests must run regardless.
        except Exception as error:
            self._client = error

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = plain_node_id(report.nodeid)
        self._results.add(vars(report).pop(CASES_KEY, "[]"), test)
        if report.when == "setup":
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
            self._suite = None
            self._results.add_failure(report.nodeid or SESSION, _failure_text(report))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._suite = None
        self._results.add_failure(SESSION, f"The session stopped before its end. {excinfo.exconly()}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        self._results.add(output.pop(CASES_KEY, "[]"))
        self._recorder.deselected |= output.get(DESELECTED_KEY, True)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None, object, object]:
        """Posts the run, after the last fixture's teardown and before the terminal's summary."""
        if exitstatus not in _RAN_TO_THE_END:
            self._results.add_failure(SESSION, f"pytest ended with exit status {int(exitstatus)}.")
        try:
            return (yield)
        finally:
            self._results.add(self._recorder.take())
            self._results.add_pass(SESSION)
            cases, tests = self._results.cases(), self._results.outcomes()
            is_whole = self._suite and exitstatus in _RAN_TO_THE_END and not self._recorder.deselected
            labels = {**self._run_labels, "suite": self._suite} if is_whole else self._run_labels
            runs = split_into_runs(labels, cases, uuid.uuid4().hex, tests)
            if cases:
                self._post(runs)
            else:
                self._post_outcomes(runs[0])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("ulpwatch")
        for line in self._lines:
            terminalreporter.line("".join(letter if letter.isprintable() else " " for letter in line))

    def _post_outcomes(self, run: Json) -> None:
        """Posts a run with no cases, which the server accepts only if one of its tests has a history."""
        line = "No comparison was made, so no run was posted."
        with suppress(Exception, KeyboardInterrupt):
            if isinstance(self._client, Client):
                self._client.ping()
                line = _describe_run(self._client.submit(run))
        self._lines.append(line)

    def _post(self, runs: list[Json]) -> None:
        if len(runs) > 1:
            self._lines.append(f"The results are too many for one run, so they make {len(runs)}.")
        try:
            if isinstance(self._client, Exception):
                raise self._client
            self._client.ping()
            while runs:
                self._lines.append(_describe_run(self._client.submit(runs[0])))
                del runs[0]
        # Whatever goes wrong, pytest's exit status must not change and the run must not be lost.
        except (Exception, KeyboardInterrupt) as error:
            reason = str(error).replace(" --", " --ulpwatch-") or "interrupted"
            self._lines += [f"Not posted: {reason}", *self._save(runs)]

    def _save(self, runs: list[Json]) -> list[str]:
        for folder in (self._save_in, Path(tempfile.gettempdir())):
            try:
                paths = [str(_write_run(folder, run)) for run in runs]
            except OSError as error:
                self._lines.append(f"Cannot save it in {folder}: {error.strerror}")
                continue
            data = ["--data", str(self._data)] if self._data else []
            command = ["ulpwatch", "import", *paths, "--server", self._server, *data]
            return ["The run is saved. Post it with:", shlex.join(command)]
        return []


@dataclass(frozen=True)
class _Entry:
    case: Json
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

    def add(self, carried: str, test: str | None = None) -> None:
        """Adds what `Recorder.take` returned. Identical repeats of a shared case count once."""
        for entry in json.loads(carried):
            case = entry["case"]
            if status_of(case) == "failed":
                self._with_mismatch.add(test)
            if entry["shared"]:
                identity = json.dumps([case["name"], case["digests"], _checks(case), status_of(case)])
                self._shared.setdefault(identity, _Entry(case, None))
            else:
                self._own.append(_Entry(case, test))

    def add_failure(self, test: str, message: str) -> None:
        self._failures.setdefault(test, message)

    def add_expected_failure(self, test: str, reason: str, message: str) -> None:
        self._xfailed.setdefault(test, (_label(f"xfail: {reason}" if reason else "xfail"), message))

    def add_pass(self, test: str) -> None:
        self._passed.add(test)

    def cases(self) -> list[Json]:
        """The run's cases, in the same order however the tests were spread over workers."""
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
        if status_of(case) != "failed" or test is None or test in self._failures:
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
    name = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
    if len(name) <= MAX_NAME_LENGTH:
        return name
    middle = f"~{hashlib.sha256(name.encode()).hexdigest()[:12]}~"
    return name[: MAX_NAME_LENGTH - len(middle) - 40] + middle + name[-40:]


def _run_labels(config: pytest.Config) -> Json:
    given = {key: value for key in RunLabels.model_fields if (value := config.getoption(f"ulpwatch_{key}"))}
    folder_name = re.sub(r"[^A-Za-z0-9._-]+", "-", config.rootpath.name).strip("._-")[:100]
    try:
        labels = RunLabels.parse({"project": folder_name or "pytest", **given})
    except InputError as error:
        raise pytest.UsageError(f"--ulpwatch-{error}") from None
    return labels.model_dump(exclude_none=True) | detect(config.rootpath, labels.commit, labels.branch)


def _suite_name(config: pytest.Config) -> str | None:
    """Names a session that runs whole folders, so that the server can tell when a case was deleted."""
    folders = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    if any(config.getoption(name, None) for name in _MAY_OMIT_TESTS) or not all(map(Path.is_dir, folders)):
        return None
    name = " ".join(["pytest", *sorted(os.path.relpath(folder, config.rootpath) for folder in folders)])
    return name if name.isprintable() and len(name) <= MAX_NAME_LENGTH else None


def _folder_option(config: pytest.Config, option: str) -> Path | None:
    given = config.getoption(f"ulpwatch_{option}")
    return config.invocation_params.dir / given if given else None


def _failure_text(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    text = report.longreprtext[-_TRACEBACK_LENGTH:]
    return f"{crash.message[:_TRACEBACK_LENGTH]}\n\n{text}" if crash else text


def _describe_run(run: Json) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in run["counts"].items() if count)
    return f"Run {run['id']}, {run['status']} ({counts}): {run['url']}"


def _write_run(folder: Path, run: Json) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"ulpwatch-run-{run[IDEMPOTENCY_KEY][-12:]}.json"
    path.write_text(json.dumps(run), encoding="utf-8")
    return path

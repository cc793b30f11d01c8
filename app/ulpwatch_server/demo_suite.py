"""The demo's unedited suite: `examples/test_layers.py`, recorded and audited as `pytest --ulpwatch` would.

Its tests are called here, since a server may have no pytest. The commits are made up, and the results real.
"""

from collections.abc import Iterator
from datetime import timedelta
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from ulpwatch.assertions.audit import audit_of_suite
from ulpwatch.assertions.interception import intercepting
from ulpwatch.assertions.log import Assertion, AssertionLog
from ulpwatch.assertions.reports import Judge
from ulpwatch.client.reporting import Reporter
from ulpwatch.jsonable import Json
from ulpwatch_server.db.engine import now

_SUITE = Path(str(files("ulpwatch_server.examples"))) / "test_layers.py"
# The second commit narrows a variance. The suite stays green, and the error drifts.
_COMMITS = {"layers-1": np.float32, "layers-2": np.float16}


def unedited_suite_runs() -> Iterator[Json]:
    """The bodies of the runs, oldest first."""
    suite: dict[str, Any] = {"__name__": _SUITE.stem}
    exec(compile(_SUITE.read_text("utf-8"), _SUITE, "exec"), suite)
    for number, (commit, dtype) in enumerate(_COMMITS.items()):
        suite["VARIANCE_DTYPE"] = dtype
        yield {
            "project": "demo-pytest",
            "commit": commit,
            "ancestors": list(_COMMITS)[:number][::-1],
            "committed_at": now().replace(microsecond=0) - timedelta(days=len(_COMMITS) - number),
            "branch": "main",
            "default_branch": "main",
            **_run_tests(suite),
        }


def _run_tests(suite: dict[str, Any]) -> Json:
    judge, cases, audits = Judge(Reporter(0)), [], {}
    for function in (name for name in suite if name.startswith("test_")):
        test = f"{_SUITE.name}::{function}"
        kept: list[Assertion] = []
        log = AssertionLog(kept.append, judge.case_of, keeps_passes=True)
        with intercepting(log.add):
            suite[function]()
        for number, assertion in enumerate(kept, 1):
            cases.append({"name": test if number == 1 else f"{test} #{number}", **judge.case_of(assertion)})
        if audit := log.audit(str(_SUITE.parent)):
            audits[test] = audit
    return {"cases": cases, "audit": audit_of_suite(audits)}

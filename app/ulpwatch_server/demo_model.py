"""The runs of `serve --demo-model`: versions of a port in examples/model.py, each really checked.

The commits and their times are made up.
"""

from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from importlib import import_module

from ulpwatch.api import model_comparison
from ulpwatch.client.reporting import Reporter
from ulpwatch.execution.case_process import CaseProcess, Save
from ulpwatch.jsonable import Json
from ulpwatch.progress import progress
from ulpwatch_server.db.engine import now

PROJECT = "demo-model"
# Oldest first: each commit, and the function that builds its port.
_VERSIONS = {"model-1": "port", "model-2": "drifted", "model-3": "broken"}
LAST_COMMIT = [*_VERSIONS][-1]
_TIME_LIMIT_S = 300
_EVIDENCE_BYTES = 2**20


class _Checker:
    """It lives in a child process, so that the server never loads PyTorch."""

    def __init__(self, _: Save) -> None:
        pass

    def cases(self) -> list[Json]:
        progress.begin("checking the example model", _TIME_LIMIT_S)
        example = import_module("ulpwatch_server.examples.model")
        ports = (getattr(example, version)() for version in _VERSIONS.values())
        checked = (model_comparison(port, example.tokens(), example.reference()) for port in ports)
        return [{**Reporter(_EVIDENCE_BYTES).case_of(each), "name": "transformer"} for each in checked]


def model_runs() -> Iterator[Json]:
    with closing(CaseProcess(_Checker)) as process:
        cases = process.call("cases")
    commits = list(_VERSIONS)
    for number, case in enumerate(cases):
        yield {
            "project": PROJECT,
            "commit": commits[number],
            "ancestors": commits[:number][::-1],
            "committed_at": now().replace(microsecond=0) - timedelta(days=len(commits) - 1 - number),
            "branch": "main",
            "default_branch": "main",
            "device": "pytorch-cpu",
            "cases": [case],
        }

"""What `serve --demo` queues: the example suite, and the commits of one kernel that led up to it.

The commits and their times are made up. The results are not: workers run each version, like any other case.
"""

import logging
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import select

from ulpwatch.cases.suite import Suite, read_suite
from ulpwatch.execution.case_process import CaseKilledError
from ulpwatch.jsonable import Json
from ulpwatch_server import demo_model
from ulpwatch_server.auth.callers import ADMIN
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Commit, Project, Run
from ulpwatch_server.demo_suite import unedited_suite_runs
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.service import Service

logger = logging.getLogger(__name__)

_EXAMPLES = Path(str(files("ulpwatch_server.examples")))
_FLAGS = {"c": [], "c-debug": ["-O0"]}
# Oldest first: the kernel's file, and the builds that were tested. The debug build lags behind the fix, so
# that one series still fails, and has a first bad commit to show.
_COMMITS = [
    ("rms_norm_v1.c", ["c"]),
    ("rms_norm_v1.c", ["c", "c-debug"]),
    ("rms_norm_v2.c", ["c", "c-debug"]),  # the drift
    ("rms_norm_v2.c", ["c", "c-debug"]),
    ("rms_norm_v3.c", []),  # the break
    ("rms_norm_v3.c", ["c", "c-debug"]),
    ("rms_norm_v3.c", ["c"]),
    ("rms_norm.c", ["c"]),  # the fix
]
_HEAD = len(_COMMITS) + 1


def queue_demo(service: Service) -> int:
    """Returns the id of the whole suite's run, which is queued last so that its project lists it first."""
    suite = read_suite(_EXAMPLES / "demo.toml")
    for body in _earlier_runs(suite):
        _queue_once(service, body)
    whole_suite = _queue_once(service, {**_labels(suite, _HEAD), "cases": suite.cases})
    for body in unedited_suite_runs():
        _queue_once(service, body)
    return whole_suite


def start_model_demo(service: Service, address: str) -> str:
    """Checks the example model in the background, unless that was done. Returns what to tell the user."""
    page = f"{address}/projects/{demo_model.PROJECT}"
    last = select(Run.id).join(Run.project).join(Run.commit)
    with service.database.reading() as session:
        if session.scalar(
            last.where(Project.name == demo_model.PROJECT, Commit.sha == demo_model.LAST_COMMIT)
        ):
            return page
    if not find_spec("torch"):
        return f"needs PyTorch. Run `{sys.executable} -m pip install torch`, and start again."
    threading.Thread(target=_post_model_runs, args=[service], daemon=True).start()
    return f"{page} (in about half a minute)"


def _post_model_runs(service: Service) -> None:
    try:
        for body in demo_model.model_runs():
            _queue_once(service, body)
    except CaseKilledError as killed:
        logger.warning("The example model was not checked: %s", killed)


def _earlier_runs(suite: Suite) -> Iterator[Json]:
    case = next(case for case in suite.cases if case.name == "rms-norm").model_dump(exclude_unset=True)
    for number, (file, devices) in enumerate(_COMMITS, start=1):
        for device in devices:
            kernel = {**case["kernel"], "source": (_EXAMPLES / "kernels" / file).read_text("utf-8")}
            kernel |= {"flags": _FLAGS[device]} if _FLAGS[device] else {}
            long_rows = {**case, "dims": {**case["dims"], "columns": [4096]}, "kernel": kernel}
            yield {**_labels(suite, number), "device": device, "cases": [long_rows]}


def _labels(suite: Suite, number: int) -> Json:
    commit, *ancestors = (f"demo-{earlier}" for earlier in range(number, 0, -1))
    return {
        "project": suite.project,
        "commit": commit,
        "ancestors": ancestors,
        "committed_at": now().replace(microsecond=0) - timedelta(days=_HEAD - number),
        "branch": "main",
        "default_branch": "main",
    }


def _queue_once(service: Service, body: Json) -> int:
    """Queues a run unless an earlier start of the server did, and returns its id."""
    request = RunIn.parse(body)
    key = f"{request.commit} on {request.device or 'every device'}"
    queued = (
        select(Run.id).join(Run.project).where(Project.name == request.project, Run.idempotency_key == key)
    )
    with service.database.reading() as session:
        if earlier := session.scalar(queued):
            return earlier
    run, jobs = submit_run(service, request, key, caller=ADMIN)
    service.broker.wake(jobs)
    return run.id

"""The requests that are timed on a large database: each GET route, the documented SQL, and the writes."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import sqlalchemy as sa
from fastapi.testclient import TestClient

from benchmarks.speed.large_project import CASE, NEVER_PASSES, PROJECT, sha_of
from benchmarks.speed.timing import Work
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Result, Run, Series
from ulpwatch_server.history.cache import clear_cache
from ulpwatch_server.main import create_app
from ulpwatch_server.monitoring.totals import fold_totals
from ulpwatch_server.notifications.announcements import watched_projects
from ulpwatch_server.results.recording import Record
from ulpwatch_server.service import Service
from ulpwatch_worker.queue import claim_next, finish, release
from ulpwatch_worker.scheduler import Scheduler
from ulpwatch_worker.sweeper import end_unserved, sweep

_SQL_PAGE = Path(__file__).parents[2] / "docs/reference/sql.md"
_IN_PROJECT = "/projects/{project}"
_CELL = "?plane=33,64,64&view=absolute&level=0&row=0&col=0"
# The placeholders name the newest run and its results, except `first`, `pull` and `earlier`. See `_fields`.
ADDRESSES = (
    *("/", "/compare", "/docs", "/healthz", "/metrics", "/openapi.json", "/signin", "/workers"),
    *(_IN_PROJECT + rest for rest in ("", "?branch={branch}", "/history", "/history?q=norm")),
    *(_IN_PROJECT + "/history" + rest for rest in ("?{case}", "?{series}", ".csv?{series}")),
    *("/runs/{run}", "/runs/{run}?status=failed", "/runs/{pull}", "/runs/{first}", "/runs/{run}/progress"),
    *("/runs/{run}/compare", "/runs/{run}/compare?with={first}", "/runs/compare?after={run}&before={first}"),
    *("/results/{passed}", "/results/{failed}", "/results/{failed}/beside/{earlier}.png"),
    *("/results/{failed}/explorer/tile" + _CELL, "/results/{failed}/explorer/element" + _CELL),
    *("/api/v1/projects", "/api/v1/workers", "/api/v1/tensors/{tensor}?project={project}"),
    *("/api/v1" + _IN_PROJECT + rest for rest in ("", "/series", "/acknowledgements", "/badge.svg")),
    "/api/v1" + _IN_PROJECT + "/notifications",
    *("/api/v1" + _IN_PROJECT + "/history?" + which for which in ("{series}", "{never_passed}", "{new}")),
    *("/api/v1/runs" + rest for rest in ("", "?project={project}&limit=10", "/{run}", "/{run}/changes")),
    *("/api/v1/runs/{run}/results", "/api/v1/runs/{run}/results?status=failed"),
    "/api/v1/runs/{run}/compare?with={first}",
    *("/api/v1/results/{failed}" + rest for rest in ("", "/case", "/heatmap.png", "/elements")),
    "/api/v1/results/{failed}/tensors/actual",
)
CACHED = (_IN_PROJECT, "/runs/{run}", "/runs/{run}/compare?with={first}")


class Workload:
    def __init__(self, service: Service, client: TestClient) -> None:
        self.service, self.client = service, client
        self.fields = _fields(service)
        self._pushes, self._lates = itertools.count(), itertools.count()

    def reads(self) -> dict[str, Work]:
        pages = {f"`{address.replace(_CELL, '')}`": partial(self._get, address) for address in ADDRESSES}
        pages |= {f"`{address}`, again": partial(self._get_again, address) for address in CACHED}
        return pages | {f"SQL: {name}": partial(self._select, sql) for name, sql in _documented()}

    def writes(self) -> dict[str, Work]:
        """These add small runs, so time them after the reads."""
        return {
            "posting a run that extends its branch": self._push,
            "posting a late run, of an older commit": self._late,
            "posting a merge queue's run, and then the same commit on its branch": self._queue_merge,
            "the rounds of the sweeper, the metrics and the notifier": self._sweep,
            "posting two cases, and picking, claiming and finishing them": self._work,
        }

    def _get(self, address: str) -> None:
        """The first view since the project changed."""
        clear_cache()
        self._get_again(address)

    def _get_again(self, address: str) -> None:
        response = self.client.get(address.format(**self.fields), follow_redirects=False)
        assert response.status_code in (200, 303), (address, response.text)

    def _select(self, sql: str) -> None:
        with self.service.database.reading() as session:
            assert session.execute(sa.text(sql)).all(), sql

    def _post(self, commit: str, ancestors: list[str], case: object = None, branch: str = "main") -> None:
        cases = [case or {"name": "smoke", "status": "passed"}]
        body = {
            "project": PROJECT,
            "branch": branch,
            "commit": commit,
            "ancestors": ancestors,
            "committed_at": now().isoformat(),
            "cases": cases,
        }
        self.client.post("/api/v1/runs", json=body).raise_for_status()

    def _push(self, case: object = None, branches: Sequence[str] = ("main",)) -> None:
        """Posts a run two commits ahead. Commits are named by their age, so new ones have negative ages."""
        age = -next(self._pushes)
        for branch in branches:
            self._post(sha_of(age - 1), [sha_of(f"before {age - 1}"), sha_of(age)], case, branch)

    def _queue_merge(self) -> None:
        self._push(branches=("merge-queue", "main"))

    def _late(self) -> None:
        """Posts a run of the oldest commit that `_push` skipped."""
        age = -next(self._lates)
        self._post(sha_of(f"before {age - 1}"), [sha_of(age)])

    def _sweep(self) -> None:
        sweep(self.service)
        end_unserved(self.service, now() - timedelta(days=1))
        fold_totals(self.service.database)
        with self.service.database.reading() as session:
            watched_projects(session)

    def _work(self) -> None:
        self._push(CASE)
        (batch,) = Scheduler(self.service, ["c"]).round()
        while lease := claim_next(self.service, batch.result_ids, "worker"):
            with self.service.database.writing() as session:
                assert finish(session, lease, Record({"status": "unchecked"}))
        with self.service.database.writing() as session:
            release(session, "worker")


@contextmanager
def open_workload(service: Service) -> Iterator[Workload]:
    """A workload whose requests pass through the whole application, in this process."""
    app = create_app(service)
    with TestClient(app, headers={"Authorization": f"Bearer {app.state.admin_token}"}) as client:
        yield Workload(service, client)
    service.database.engine.dispose()


def _documented() -> list[tuple[str, str]]:
    """The manual's SQL examples that query one project, each named by the words that introduce it."""
    examples = re.findall(
        r"\n\n([A-Z][^.,:\n]*)[^\n]*:\n\n```sql\n(.*?)```", _SQL_PAGE.read_text(), re.DOTALL
    )
    return [(name.lower(), sql) for name, sql in examples if "project =" in sql]


def _fields(service: Service) -> dict[str, object]:
    with service.database.reading() as session:
        run = session.scalars(sa.select(sa.func.max(Run.id))).one()
        pull = session.get_one(Run, run - 2)
        results = session.scalars(
            sa.select(Result).where(Result.run_id == run).order_by(Result.series_id)
        ).all()
        failed = next(each for each in results if each.status == "failed" and each.series_id != NEVER_PASSES)
        earlier = sa.select(sa.func.min(Result.id)).where(Result.series_id == failed.series_id)
        followed = {"series": failed.series_id, "never_passed": NEVER_PASSES, "new": results[-1].series_id}
        series = {name: session.get_one(Series, key) for name, key in followed.items()}
        return {
            **{"project": PROJECT, "run": run, "first": 1, "pull": pull.id, "branch": pull.branch},
            **{"passed": results[0].id, "failed": failed.id, "earlier": session.scalar(earlier)},
            **{name: urlencode({"case": each.name, "device": each.device}) for name, each in series.items()},
            **{"case": urlencode({"case": failed.name}), "tensor": failed.actual_id},
        }

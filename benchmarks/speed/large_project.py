"""A project with a long history, written by bulk SQL from two real results."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ulpwatch.cases.labels import digest
from ulpwatch.cases.plan import plan_point
from ulpwatch.cases.schema import Case
from ulpwatch.cases.sweep import sweep
from ulpwatch.execution.execute import run_case
from ulpwatch.execution.kernels.runner import KernelRunner
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.layout import TensorType
from ulpwatch_server.backup import tensor_path
from ulpwatch_server.commits.commit_index import reindex_commits
from ulpwatch_server.db.engine import Database, now, use_write_ahead_log
from ulpwatch_server.db.lookups import ensure_project
from ulpwatch_server.db.tables import Base, Commit, CommitParent, Result, Run, Series, StoredCase
from ulpwatch_server.history.acknowledgements import acknowledge
from ulpwatch_server.results.recording import Record, record_outcome
from ulpwatch_server.service import Service
from ulpwatch_server.storage.catalog import held_among, record_tensors

PROJECT = "demo"
# Repeated from the newest run back, so that the recent past is the same at any size.
JOBS = ("push", "push", "pull", "nightly", "push", "rerun", "push", "pull", "push", "push")
DEVICES = {False: ("c", "cuda", "opencl", "simulator"), True: ("board-a", "board-b")}
FAMILIES = ("rms-norm", "softmax", "matmul", "gelu", "layer-norm", "rope", "add", "conv", "sum", "attention")
NEVER_PASSES = 7
# With M = 33 it leaves the last row unwritten.
_SOURCE = """void add(const float *a, const float *b, float *out, int m, int n) {
    for (int i = 0; i < m / 32 * 32 * n; i++) out[i] = a[i] + b[i];
}"""
CASE = {
    "name": "add",
    "op": "add",
    "dims": {"M": [32, 33], "N": [64]},
    "inputs": {"a": {"shape": ["M", "N"]}, "b": {"shape": ["M", "N"]}},
    "kernel": {"backend": "c", "source": _SOURCE, "entry": "add", "args": ["a", "b", "out", "M", "N"]},
}
_RESULTS = Base.metadata.tables["results"]
_LABELS = ("series_id", "name", "base_name", "op", "dtype", "dims", "device")


class Job(NamedTuple):
    run_id: int
    kind: str
    # How many runs came after its commit's first.
    age: int


def sha_of(name: object) -> str:
    return hashlib.sha1(str(name).encode()).hexdigest()


def fill(service: Service, runs: int, width: int = 1000) -> None:
    """Adds `runs` runs of `width` results each.

    One case in 50 fails, one in 50 has an error that varies, and one in 200 has just drifted.
    """
    service.prepare()
    # Before the long write, since storing a file that is there already is a write of its own.
    records = _pass_and_failure(service)
    with _in_bulk(service.database) as session:
        project = ensure_project(session, PROJECT)
        jobs = _add_runs(session, project.id, runs)
        points, templates = _add_series(session, project.id, runs, width), _templates(session, records)
        copy = _insert_results(points, templates)
        for job in jobs:
            session.execute(copy, {"run": job.run_id, "age": job.age, "nightly": job.kind == "nightly"})
        for table in (points, templates):
            table.drop(session.connection())
        reindex_commits(session, project)
    with service.database.writing() as session:
        known = sa.select(sa.func.min(Result.id)).where(Result.series_id == NEVER_PASSES)
        acknowledge(session, session.scalars(known).one(), "known_failure", note="Known.", token="admin")
    if service.database.engine.dialect.name == "postgresql":
        # As autovacuum would have by now. Nothing analyses an SQLite file, so neither does this.
        with service.database.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")


def add_files(service: Service, count: int) -> None:
    """Gives the project so many stored tensors, unless it has them. They are empty, and are only listed."""
    ids = [hashlib.sha256(str(number).encode()).hexdigest() for number in range(count)]
    with service.database.writing() as session:
        project_id = ensure_project(session, PROJECT).id
        if held_among(session, project_id, ids[-1:]):
            return
        for key in ids:
            path = tensor_path(service.settings.data, key)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        record_tensors(session, project_id, dict.fromkeys(ids, TensorType(DTYPES["float32"], (0,))))


def trim(service: Service, runs: int) -> None:
    """Deletes the runs that were added since `fill`, from a PostgreSQL database."""
    with service.database.writing() as session:
        # Checking the foreign keys would read every result.
        session.execute(sa.text("SET LOCAL session_replication_role = replica"))
        last_commit = session.scalar(sa.select(sa.func.max(Run.commit_id)).where(Run.id <= runs))
        for run_id in (Result.run_id, StoredCase.run_id, Run.id):
            session.execute(sa.delete(run_id.class_).where(run_id > runs))
        for commit_id in (CommitParent.commit_id, Commit.id):
            session.execute(sa.delete(commit_id.class_).where(commit_id > last_commit))


@contextmanager
def _in_bulk(database: Database) -> Iterator[Session]:
    """Each database's quickest way to take many rows. None of it outlasts the block."""
    if database.engine.dialect.name == "sqlite":
        # An open connection would see the write-ahead log vanish, and take the database for replaced.
        database.engine.dispose()
        with database.engine.connect() as connection:
            connection.connection.executescript("PRAGMA journal_mode=OFF; PRAGMA cache_size=-1000000")
        with database.writing() as session:
            yield session
        database.engine.dispose()
        use_write_ahead_log(database.engine)
        return
    with database.writing() as session:
        session.execute(sa.text("SET LOCAL session_replication_role = replica"))
        for index in _RESULTS.indexes:
            index.drop(session.connection())
        yield session
        for index in _RESULTS.indexes:
            index.create(session.connection())


def _add_runs(session: Session, project_id: int, count: int) -> list[Job]:
    """Each push brings two commits, and tests the second. The database is empty, so ids count from 1."""
    commits: list[Json] = []
    runs, jobs = [], []
    tip, tip_id, tip_age = None, 0, 0
    for run_id, age in enumerate(reversed(range(count)), start=1):
        kind = JOBS[age % len(JOBS)] if tip else "push"
        own = {"project_id": project_id, "created_at": now() - timedelta(hours=age + 1), "branch": "main"}
        if kind in ("push", "pull"):
            chain = [tip, sha_of(f"before {age}"), sha_of(age)]
            shared = {"project_id": project_id, "parents_known": True}
            commits += [{**shared, "sha": b, "parent_sha": a} for a, b in itertools.pairwise(chain)]
        if kind == "push":
            tip, tip_id, tip_age = sha_of(age), len(commits), age
        if kind == "pull":
            own |= {"branch": f"topic-{age}", "pull_request": str(run_id), "commit_id": len(commits)}
        runs.append({"commit_id": tip_id, "pull_request": None, "request_digest": sha_of(run_id), **own})
        jobs.append(Job(run_id, kind, age if kind == "pull" else tip_age))
    cases = [{"run_id": job.run_id, "time_limit_s": 60, "spec": {"format": 1, **CASE}} for job in jobs]
    ids = {commit["sha"]: number for number, commit in enumerate(commits, start=1)}
    parents = [
        {"commit_id": ids[x["sha"]], "number": 1, "parent_id": ids[x["parent_sha"]]} for x in commits[1:]
    ]
    for model, rows in ((Commit, commits), (CommitParent, parents), (Run, runs), (StoredCase, cases)):
        session.execute(sa.insert(model).execution_options(render_nulls=True), rows)
    return jobs


def _add_series(session: Session, project_id: int, runs: int, width: int) -> sa.Table:
    """A scratch table of what each run holds. Its last case gives way to a new one every ten runs."""
    rows: list[Json] = []
    for nightly, devices in DEVICES.items():
        for slot in range(width):
            number, device = divmod(slot, len(devices))
            family, dtype = FAMILIES[number % len(FAMILIES)], ("float32", "float16")[number // 10 % 2]
            replaced = slot == width - 1 and not nightly
            for newest in range(0, runs, 10) if replaced else [0]:
                dims = {"M": 32 + newest + replaced, "N": 16 * (1 + number // 20)}
                name = f"{family}[M={dims['M']},N={dims['N']},dtype={dtype}]"
                labels = len(rows) + 1, name, family, family.replace("-", "_"), dtype, dims, devices[device]
                span = {"newest": newest, "oldest": newest + 9 if replaced else runs, "is_nightly": nightly}
                rows.append(dict(zip(_LABELS, labels, strict=True)) | span)
    series = [{"project_id": project_id, "name": row["name"], "device": row["device"]} for row in rows]
    session.execute(sa.insert(Series), series)
    spans = sa.Column("newest", sa.Integer), sa.Column("oldest", sa.Integer)
    return _scratch(session, "points", rows, *spans, sa.Column("is_nightly", sa.Boolean))


def _pass_and_failure(service: Service) -> list[Record]:
    with closing(KernelRunner()) as runner:
        plans = [plan_point(point, lambda _: None) for point in sweep(Case.parse(CASE))]
        outcomes = [run_case(plan, service.store.get, runner) for plan in plans]
    assert [outcome.status for outcome in outcomes] == ["passed", "failed"]
    return [record_outcome(outcome, service.store, 2**20) for outcome in outcomes]


def _templates(session: Session, records: list[Record]) -> sa.Table:
    """A scratch table of what a worker stores for a pass and for a failure."""
    record_tensors(session, ensure_project(session, PROJECT).id, records[0].tensors | records[1].tensors)
    shared = {
        "backend": "c",
        "queue": "c",
        "params": {},
        "attempt": 1,
        "finished_at": now() - timedelta(days=1),
    }
    shared |= {f"{name}_digest": digest(name) for name in ("checks", "kernel", "inputs")}
    return _scratch(session, "templates", [record.columns | shared for record in records])


def _scratch(session: Session, name: str, rows: list[Json], *more: sa.Column[Any]) -> sa.Table:
    columns = [sa.Column(each.name, each.type) for each in _RESULTS.columns if each.name in rows[0]]
    table = sa.Table(name, sa.MetaData(), *columns, *more)
    table.create(session.connection())
    session.execute(table.insert(), rows)
    return table


def _insert_results(points: sa.Table, templates: sa.Table) -> sa.Insert:
    """The INSERT that makes one run's results, by copying a template for each series."""
    run, age = sa.bindparam("run", type_=sa.Integer), sa.bindparam("age", type_=sa.Integer)
    series = points.c.series_id
    fails = (series % 100 == NEVER_PASSES) | ((series + age // 4 * 13) % 100 == 14)
    jitter = sa.case((series % 50 == 3, (series + run * 7) % 11), else_=0)
    level = sa.case(((series + age // 4 * 31) % 200 == 20, 250), else_=100) + jitter
    share = sa.case((fails, templates.c.tolerance_used), else_=level * (series % 37 + 1) * sa.literal(1e-4))
    columns = {each.name: each for each in (*templates.c, *(points.c[name] for name in _LABELS))} | {
        "run_id": run,
        "case_id": run,
        "tolerance_used": share,
        "max_abs": level * (series % 37 + 1) * sa.literal(1e-9),
        "rmse": level * (series % 37 + 1) * sa.literal(2e-10),
        "output_digest": templates.c.output_digest + sa.cast(series * 1000 + level, sa.Text),
    }
    rows = sa.select(*columns.values()).where(
        templates.c.status == sa.case((fails, "failed"), else_="passed"),
        points.c.is_nightly == sa.bindparam("nightly"),
        age.between(points.c.newest, points.c.oldest),
    )
    return sa.insert(_RESULTS).from_select(list(columns), rows)

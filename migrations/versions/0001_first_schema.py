"""Projects, commits, series, tensors, runs, cases, results, parts and workers, and the view result_stats."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

INT = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)

COUNTS = ("element_count", "nonfinite_mismatches", "failures", "guard_errors")
MEASURES = ("tolerance_used", "max_abs", "mean_abs", "mean_signed", "max_rel", "max_ulp", "rmse", "cosine")


def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def key() -> sa.Column[Any]:
    return sa.Column("id", INT, primary_key=True)


def reference(name: str, table: str, nullable: bool = False) -> sa.Column[Any]:
    return sa.Column(name, INT, sa.ForeignKey(f"{table}.id"), nullable=nullable)


def figures() -> list[sa.Column[Any]]:
    stored = optional(sa.Text, "heatmap_id", "actual_id", "expected_id")
    return [*optional(INT, *COUNTS), *optional(sa.Double, *MEASURES), *stored]


def index(table: str, *columns: str) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, list(columns))


def upgrade() -> None:
    create_projects()
    create_runs()
    create_results()
    create_workers()
    op.execute(
        f"""
        CREATE VIEW result_stats AS
        SELECT results.id AS result_id, results.run_id, projects.name AS project,
               commits.sha AS commit_sha, runs.branch, runs.created_at,
               results.name, results.base_name, results.device, results.backend, results.op, results.dtype,
               results.status, results.error_kind, {", ".join(COUNTS + MEASURES)},
               results.inputs_digest, results.output_digest, results.kernel_digest, results.checks_digest
        FROM results
        JOIN runs ON runs.id = results.run_id
        JOIN projects ON projects.id = runs.project_id
        LEFT JOIN commits ON commits.id = runs.commit_id
        """
    )


def create_projects() -> None:
    op.create_table(
        "projects",
        key(),
        *required(sa.Text, "name"),
        *required(TIME, "created_at"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "commits",
        key(),
        reference("project_id", "projects"),
        *required(sa.Text, "sha"),
        *optional(sa.Text, "parent_sha"),
        *optional(TIME, "committed_at"),
        sa.UniqueConstraint("project_id", "sha"),
    )
    op.create_table(
        "series",
        key(),
        reference("project_id", "projects"),
        *required(sa.Text, "name", "device"),
        sa.UniqueConstraint("project_id", "name", "device"),
    )
    op.create_table(
        "tensors",
        reference("project_id", "projects"),
        *required(sa.Text, "id", "dtype"),
        *required(sa.JSON, "shape"),
        *required(INT, "size_bytes"),
        *required(TIME, "created_at"),
        sa.PrimaryKeyConstraint("project_id", "id"),
    )


def create_runs() -> None:
    op.create_table(
        "runs",
        key(),
        reference("project_id", "projects"),
        reference("commit_id", "commits", nullable=True),
        *optional(sa.Text, "branch", "device", "idempotency_key"),
        *required(sa.Text, "request_digest"),
        *required(TIME, "created_at"),
        sa.UniqueConstraint("project_id", "idempotency_key"),
    )
    index("runs", "commit_id")
    index("runs", "project_id", "id")
    op.create_table(
        "cases",
        key(),
        reference("run_id", "runs"),
        *required(sa.Double, "time_limit_s"),
        *required(sa.JSON, "spec"),
    )
    index("cases", "run_id")


def create_results() -> None:
    op.create_table(
        "results",
        key(),
        reference("run_id", "runs"),
        reference("case_id", "cases"),
        reference("series_id", "series"),
        *required(sa.Text, "name", "base_name", "dtype", "device", "backend", "queue", "status", "judged_by"),
        *optional(sa.Text, "op", "hard_values", "worker", "error_kind"),
        *required(sa.JSON, "dims", "params"),
        *required(INT, "attempt", "attempts_left", "resends"),
        *optional(TIME, "due_at", "started_at", "finished_at"),
        *optional(sa.Text, "inputs_digest", "output_digest", "kernel_digest"),
        *required(sa.Text, "checks_digest"),
        *optional(sa.Double, "kernel_seconds"),
        *figures(),
        *optional(sa.Text, "error_message", "note"),
        *optional(sa.JSON, "input_ids", "environment", "report"),
        *required(sa.Text, "log"),
    )
    index("results", "run_id", "id")
    index("results", "run_id", "status")
    index("results", "series_id", "id")
    for column in ("due_at", "tolerance_used", "max_abs", "max_rel", "max_ulp", "rmse"):
        index("results", column)
    op.create_table(
        "parts",
        reference("result_id", "results"),
        *required(sa.Text, "name", "status"),
        *figures(),
        sa.PrimaryKeyConstraint("result_id", "name"),
    )


def create_workers() -> None:
    op.create_table(
        "workers",
        *required(sa.Text, "name", "host"),
        *required(INT, "slots"),
        *required(sa.JSON, "labels", "devices"),
        *required(TIME, "started_at", "alive_until"),
        sa.PrimaryKeyConstraint("name"),
    )

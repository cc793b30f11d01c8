"""Notification addresses, what they have been told, and the messages that wait for them."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

BIG_INT = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _reference(table: str, column: str, target: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [f"{target}.id"], name=f"fk_{table}_{column}")


def upgrade() -> None:
    op.create_table(
        "notify_addresses",
        sa.Column("id", BIG_INT, nullable=False),
        sa.Column("project_id", BIG_INT, nullable=False),
        sa.Column("position", BIG_INT, nullable=False),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("service", sa.Text, nullable=False),
        sa.Column("delivered_at", sa.DateTime(timezone=True)),
        sa.Column("failed_at", sa.DateTime(timezone=True)),
        sa.Column("error", sa.Text),
        sa.Column("dropped", BIG_INT, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_notify_addresses"),
        _reference("notify_addresses", "project_id", "projects"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "watches",
        sa.Column("project_id", BIG_INT, nullable=False),
        sa.Column("base_url", sa.Text, nullable=False),
        sa.Column("branch", sa.Text),
        sa.Column("last_run_id", BIG_INT, nullable=False),
        sa.Column("pending", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("project_id", name="pk_watches"),
        _reference("watches", "project_id", "projects"),
    )
    op.create_table(
        "announced",
        sa.Column("series_id", BIG_INT, nullable=False),
        sa.Column("project_id", BIG_INT, nullable=False),
        sa.Column("result_id", BIG_INT, nullable=False),
        sa.PrimaryKeyConstraint("series_id", name="pk_announced"),
        _reference("announced", "series_id", "series"),
        _reference("announced", "project_id", "projects"),
        _reference("announced", "result_id", "results"),
    )
    op.create_table(
        "deliveries",
        sa.Column("id", BIG_INT, nullable=False),
        sa.Column("address_id", BIG_INT, nullable=False),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("attempts", BIG_INT, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_deliveries"),
        _reference("deliveries", "address_id", "notify_addresses"),
    )

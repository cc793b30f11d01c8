"""Indexes of the few rows that routine work looks for, and vacuums that keep up with the queue."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    plain_heatmap = "length(heatmap_id) = 64"
    _partial("commits_short", ["project_id"], "length(sha) < 40")
    _partial("results_with_evidence", ["id"], f"(status IN ('failed', 'error') OR {plain_heatmap})")
    _partial("parts_plain_heatmap", ["result_id"], plain_heatmap)
    _partial(
        "acknowledgements_edited", ["project_id"], "(NOT posted_with_result OR withdrawn_at IS NOT NULL)"
    )
    op.create_index("ix_acknowledgements_result_id", "acknowledgements", ["result_id"])
    if op.get_bind().dialect.name == "postgresql":
        # Each look at the queue walks over the jobs that ended since the last vacuum of its index.
        op.execute(
            "ALTER TABLE results SET (autovacuum_vacuum_scale_factor = 0.005, vacuum_index_cleanup = on)"
        )


def _partial(name: str, columns: list[str], condition: str) -> None:
    where = sa.text(condition)
    op.create_index(f"ix_{name}", name.partition("_")[0], columns, sqlite_where=where, postgresql_where=where)

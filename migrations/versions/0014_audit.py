"""The audit of a pytest session."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("runs", sa.Column("audit", sa.JSON(none_as_null=True), nullable=True))

"""The relative errors of a model's layers, so that a layer's history reads no report."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    for name in ("own_error", "accumulated_error"):
        op.add_column("parts", sa.Column(name, sa.Double))

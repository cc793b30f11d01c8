"""The token that posted each run, and the failures whose removal has been announced."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"

BIG_INT = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("runs", sa.Column("token_id", BIG_INT, nullable=True))
    op.add_column("announced", sa.Column("removed", sa.Boolean, nullable=False, server_default=sa.false()))

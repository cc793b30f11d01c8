"""Alembic revisions, installed as `app.migrations`."""

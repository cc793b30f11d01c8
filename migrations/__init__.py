"""Alembic revisions, installed as `ulpwatch_server.migrations`."""

"""Keeps the tensor store within ULPWATCH_RETENTION_BYTES by deleting the least useful files."""

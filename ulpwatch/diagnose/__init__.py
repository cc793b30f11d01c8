"""From errors to their causes."""

"""Dtypes, layouts and file formats."""

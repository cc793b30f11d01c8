"""Measurements of ulpwatch, run from a checkout."""

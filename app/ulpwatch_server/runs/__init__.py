"""Runs: the cases submitted together."""

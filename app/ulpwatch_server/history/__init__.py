"""Results followed over commits: baselines, changes, drift and acknowledged failures.

Start with `samples.py`, which defines the terms. docs/explanation/history.md has the rules.
"""

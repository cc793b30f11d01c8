"""Runs: the cases that were submitted together.

A new column of the run page is a field in `results_table.py`, shown by `templates/run/results_table.html`.
"""

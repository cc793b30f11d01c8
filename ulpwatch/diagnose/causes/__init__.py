"""Causes that need no op: where the errors are, what the wrong elements hold, and what the guards saw.

Add a faulty function of the reference to `values.value_hypotheses`, a spatial pattern to `positions` and to
`findings._PATTERNS`, and a reordering to `misplaced._moves`.
"""

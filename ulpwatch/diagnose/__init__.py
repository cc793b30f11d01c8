"""Finds the likely cause of a failed comparison.

`findings.diagnose` is the entry point, and ranks the causes.

A new cause goes in `causes/` if the output and the reference are enough to show it, and in `op_causes/` if it
needs the op and its inputs. Most causes are a `hypothesis.Hypothesis`: a prediction of the faulty output.
"""

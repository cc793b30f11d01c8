"""Runs a plan and makes its result.

execute.py takes a case from its inputs to its result, launch.py launches its kernel, and check.py judges
each output. `verify` and `compare` have their tensors already, so they start at check.py.
"""

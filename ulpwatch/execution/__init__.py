"""Runs a plan and makes its result.

execute.py takes a case from its inputs to its result, launch.py launches its kernel, and check.py judges
each output. `verify` and `compare` have their tensors already, so they need only check.py. `verify` reaches
it through local_op.py or local_function.py, on the device that placement.py picks.
"""

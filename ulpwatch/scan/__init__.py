"""The pass over an output and its reference that applies the rules and builds the report.

`judge.judge` is the entry point. `scanner` cuts the tensors into blocks, which `numpy_scan` or, for large
tensors, `compiled` measures. `sensitivity` then works out what the checks could have caught.
"""

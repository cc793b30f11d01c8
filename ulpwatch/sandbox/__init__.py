"""Confines the kernels that a worker runs. docs/explanation/security.md gives the threat model.

`policy` says what is allowed, `bubblewrap` and `start` set that up, and `process` enforces the limits.
"""

"""Runs kernels in child processes.

`runner` is the entry point. It talks through `channel` to `child`, which calls a backend. `devices` probes
which backends work on this host.
"""

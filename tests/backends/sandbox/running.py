"""Runs cases as a worker's slot does."""

from contextlib import closing
from dataclasses import replace

from tests.kernels import plans, python_case
from ulpwatch.execution.execute import run_case
from ulpwatch.execution.kernels.runner import KernelRunner


def run_in(sandbox, *cases):
    with closing(KernelRunner(sandbox=sandbox)) as runner:
        return [run_case(plan, {}.__getitem__, runner).to_dict() for plan in plans(*cases)]


def outcomes(sandbox, *cases):
    return [result["error"] or result["status"] for result in run_in(sandbox, *cases)]


def limited(sandbox, **limits):
    return replace(sandbox, limits=replace(sandbox.limits, **limits))


def loading_with(statements, name="python"):
    """A correct Python kernel, whose module does this when it loads."""
    return python_case(f"import os, socket, sys\n{statements}\ndef kernel(a, b): return a + b", name)

"""Builds the C kernels, once for each dtype, and launches them."""

import ctypes
import functools
import math
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.faults import FAULTS
from benchmarks.problems import DTYPES, Array, Problem
from benchmarks.recipes import RECIPES

SOURCES = sorted((Path(__file__).parent / "kernels").glob("*.c"))

# The source alone decides what is fused and how it is rounded.
_FLAGS = ["-O2", "-shared", "-fPIC", "-ffp-contract=off", "-frounding-math", "-Wl,-Bsymbolic"]
_METHODS = sorted({method for recipe in RECIPES.values() for method in recipe.methods})
_BUGS = [None, *sorted({fault.bug for faults in FAULTS.values() for fault in faults})]
_INTEGERS = ("method", "bug", "rows", "columns", "terms", "position", "heads", "causal", "tanh", "left")


class _Launch(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int) for name in _INTEGERS), ("eps", ctypes.c_float))


@functools.cache
def _library(dtype: str) -> ctypes.CDLL:
    macros = [f"-D{dtype.upper()}"]
    macros += [f"-DMETHOD_{name.upper()}={number}" for number, name in enumerate(_METHODS)]
    macros += [f"-DBUG_{name.upper()}={number}" for number, name in enumerate(_BUGS) if name]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{dtype}.so"
        subprocess.run([*compiler, *_FLAGS, *macros, *SOURCES, "-o", path, "-lm"], check=True)
        return ctypes.CDLL(str(path))


def _options(problem: Problem, method: str, bug: str | None, position: int) -> _Launch:
    columns = problem.shape[-1] if len(problem.shape) > 1 else 1
    return _Launch(
        method=_METHODS.index(method),
        bug=_BUGS.index(bug),
        rows=math.prod(problem.shape) // columns,
        columns=columns,
        terms=problem.length,
        position=position,
        heads=problem.shape[0],
        causal=problem.params.get("causal", False),
        tanh=problem.params.get("approximate") == "tanh",
        left=problem.params.get("left", 0),
        eps=problem.params.get("eps", 0),
    )


def run_c(problem: Problem, method: str, bug: str | None = None, position: int = 0) -> Array:
    """The output starts as +infinity, as a guarded one does."""
    library = _library(problem.dtype)
    kernel = library["exponential" if problem.op == "exp" else problem.op]
    out = np.full(problem.shape, np.inf, DTYPES[problem.dtype])
    inputs = [ctypes.c_void_p(tensor.ctypes.data) for tensor in problem.inputs.values()]
    inputs += [ctypes.c_void_p()] * (3 - len(inputs))
    options = _options(problem, method, bug, position)
    library.launch(ctypes.byref(options), kernel, *inputs, ctypes.c_void_p(out.ctypes.data))
    return out

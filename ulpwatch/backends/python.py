"""Python kernels: a function that takes the inputs by name and returns the output, or fills in `out`."""

import platform
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from ulpwatch.backends.base import Backend, Call, Loaded
from ulpwatch.errors import ErrorKind, InputError, NoVerdictError
from ulpwatch.jsonable import Json


def load(kernel: Json, dtype: str) -> Loaded:
    # Imported here, so that a C kernel's process starts without them.
    import inspect

    import numpy as np

    from ulpwatch.tensors.convert import as_array
    from ulpwatch.tensors.dtypes import DTYPES
    from ulpwatch.tensors.layout import TensorType

    function = _import_function(kernel["source"], kernel.get("entry", "kernel"))
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def launch(call: Call) -> None:
        tensors = {
            name: np.ndarray(
                buffer.shape, DTYPES[buffer.dtype], call.memory, buffer.offset, buffer.byte_strides
            )
            for name, buffer in call.buffers.items()
        }
        out = tensors["out"] if "out" in parameters else tensors.pop("out")
        scalars = {name: value for name, value in call.scalars.items() if takes_any or name in parameters}
        with _blaming_the_kernel("crash"):
            returned = function(**tensors, **scalars)
        in_place = "out" in parameters or len({buffer.offset for buffer in call.buffers.values()}) < len(
            call.buffers
        )
        if returned is None and in_place:
            return
        try:
            result = as_array(returned)
        except InputError as error:
            raise NoVerdictError("crash", f"the kernel must return its output: {error}") from None
        if TensorType.of(result) != TensorType.of(out):
            message = f"the kernel returned {TensorType.of(result)}, but the output is {TensorType.of(out)}"
            raise NoVerdictError("crash", message)
        out[...] = result

    environment = {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "machine": platform.machine(),
    }
    return Loaded(launch, environment, writes_output="out" in parameters)


def _import_function(source: str, entry: str) -> Callable[..., Any]:
    # A real file, since tracebacks and JIT compilers read a function's source from it.
    path = Path("kernel.py")
    path.write_text(source, encoding="utf-8")
    spec = spec_from_file_location("kernel", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules["kernel"] = module_from_spec(spec)
    with _blaming_the_kernel("compile"):
        spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, entry, None)
    if function is None or not callable(function):
        raise NoVerdictError(
            "compile", f"the kernel defines no function {entry!r}; name its function in `entry`"
        )
    return function


@contextmanager
def _blaming_the_kernel(kind: ErrorKind) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        trace = traceback.TracebackException.from_exception(error)
        ours = (
            __file__,
            "contextlib.py",
            "<frozen importlib._bootstrap>",
            "<frozen importlib._bootstrap_external>",
        )
        trace.stack[:] = [frame for frame in trace.stack if not frame.filename.endswith(ours)]
        raise NoVerdictError(kind, "".join(trace.format()).replace(f"{Path.cwd()}/", "")) from None


BACKEND = Backend(
    "python",
    required=("source",),
    optional=("entry", "framework", "device"),
    load=load,
    probe=list,
    in_host_memory=True,
)

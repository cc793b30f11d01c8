"""Calls a Python kernel with NumPy arrays or PyTorch tensors, and stores what it returns."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulpwatch.backends.arrays import input_names, regions, store, view
from ulpwatch.backends.base import Buffer, Call
from ulpwatch.backends.probing import require
from ulpwatch.error_model.hardware import device_architecture
from ulpwatch.errors import ErrorKind, InputError, NoVerdictError, UnsupportedError
from ulpwatch.jsonable import Json
from ulpwatch.kernel_calls import gradient_name, gradients, laid_out, require_differentiable
from ulpwatch.processes import loading_for_good
from ulpwatch.tensors.convert import as_array, synchronise
from ulpwatch.tensors.dtypes import DTYPES, Array, bits_of

if TYPE_CHECKING:
    from ulpwatch.backends.python_reference import TracingServer

_PACKAGE = Path(__file__).parents[1]
# Not `kernel`, which may be a module of the project.
_MODULE = "ulpwatch_kernel"
_IMPORT_HINT = "If that module is yours, name the folder that holds it in the kernel's `include`."


class PythonKernel:
    """A kernel's function. It gets PyTorch tensors if there is a device, and otherwise NumPy arrays."""

    def __init__(
        self, source: str, entry: str, device: "TorchDevice | None", package: Sequence[str] = ()
    ) -> None:
        self._function = _import_function(source, entry, ".".join([*package, _MODULE]))
        self._device = device
        self._parameters = inspect.signature(self._function).parameters
        self._tracing: TracingServer | None = None

    def takes_an_output(self, call: Call) -> bool:
        return any(name in self._parameters for name in call.outputs)

    def launch(self, call: Call) -> None:
        if call.request:
            # Imported here, so that a kernel's process starts without the tracer.
            from ulpwatch.backends.python_reference import TracingServer

            framework = "torch" if self._device else "numpy64"
            self._tracing = self._tracing or TracingServer(self._outputs, framework, self._function)
            with _blaming_the_kernel("crash"):
                self._tracing.answer(call, call.request)
            return
        if self._device is None:
            results = self._results(call, {name: view(call, name) for name in call.buffers})
        else:
            tensors, memory = self._device.upload(call)
            results = self._results(call, tensors)
            with _blaming_the_kernel("crash"):
                self._device.download(call, memory)
        for name, result in results.items():
            store(call, name, result, "the kernel returned")

    def _results(self, call: Call, tensors: dict[str, Any]) -> dict[str, Array]:
        """The outputs that the function returns. It has filled in any others."""
        with _blaming_the_kernel("crash"):
            # A function that names an upstream gradient computes the gradients itself.
            upstream = (gradient_name(name) for name in (call.backward or {}).get("outputs", ()))
            if call.backward and self._device and not any(name in self._parameters for name in upstream):
                outputs = self._with_gradients(call, call.backward, tensors)
            else:
                outputs = self._outputs(call, tensors)
        return {name: _copy(value) for name, value in outputs.items() if name not in self._parameters}

    def _with_gradients(self, call: Call, backward: Json, tensors: dict[str, Any]) -> dict[str, Any]:
        leaves = {name: tensors[name].detach().requires_grad_() for name in backward["of"]}
        outputs = self._outputs(call.without_gradients(), tensors | leaves)
        require_differentiable(outputs, "kernel")
        upstream = {name: tensors[gradient_name(name)] for name in backward["outputs"]}
        if backward["layout"] != "contiguous":
            upstream = {name: laid_out(values, backward["layout"]) for name, values in upstream.items()}
        return outputs | gradients(outputs, upstream, leaves)

    def _outputs(self, call: Call, tensors: dict[str, Any]) -> dict[str, Any]:
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        scalars = {
            name: value for name, value in call.scalars.items() if takes_kwargs or name in self._parameters
        }
        filled = [name for name in call.outputs if name in self._parameters]
        passed = [*input_names(call), *filled]
        returned = self._function(**{name: tensors[name] for name in passed}, **scalars)
        passed_buffers = {call.buffers[name].start for name in passed}
        must_return = [name for name in call.outputs if call.buffers[name].start not in passed_buffers]
        # An output that the function was handed is judged as it left it, whatever it returns.
        return _name_results(returned, call.outputs, must_return) | {name: tensors[name] for name in filled}


class TorchDevice:
    """Moves a call's buffers to a PyTorch device and back, together with their guard zones."""

    def __init__(self, name: str) -> None:
        with loading_for_good():
            self._torch = require("torch", "torch")
        try:
            self._device = self._torch.device(name)
            self._torch.zeros(1, device=self._device).cpu()
            self._module = self._torch.get_device_module(self._device)
            # Triton launches on the current device, whichever one holds its tensors.
            if self._device.index is not None and hasattr(self._module, "set_device"):
                self._module.set_device(self._device)
        except Exception as error:
            raise NoVerdictError("infrastructure", f"PyTorch cannot use {name!r}: {error}") from None

    def environment(self) -> dict[str, str]:
        found = {"torch": str(self._torch.__version__)}
        if self._device.type != "cpu":
            named = hasattr(self._module, "get_device_name")
            found["device"] = self._module.get_device_name(self._device) if named else self._device.type
        if self._device.type == "cuda":
            found["device"] += f" ({device_architecture(self._torch.empty(0, device=self._device))})"
            version = self._torch.version
            found["runtime"] = f"HIP {version.hip}" if version.hip else f"CUDA {version.cuda}"
        return found

    def upload(self, call: Call) -> tuple[dict[str, Any], dict[int, Any]]:
        """The tensors by name, and the memory that holds them. On `cpu` that is the shared file itself."""
        if self._device != self._torch.device("cpu") and not all(
            map(_has_guard_zones, call.buffers.values())
        ):
            raise NoVerdictError("input", f"guard pages need host memory, and {self._device} works on a copy")
        memory = {
            start: self._torch.from_numpy(data).to(self._device) for start, data in regions(call).items()
        }
        return {name: self._tensor(memory[at.start], at) for name, at in call.buffers.items()}, memory

    def download(self, call: Call, memory: dict[int, Any]) -> None:
        # The kernel may have used streams of its own.
        synchronise(self._device)
        for start, data in regions(call).items():
            self._torch.from_numpy(data).copy_(memory[start])

    def _tensor(self, memory: Any, buffer: Buffer) -> Any:
        dtype = getattr(self._torch, buffer.dtype, None)
        if dtype is None:
            advice = "; pack the elements into uint8" if bits_of(DTYPES[buffer.dtype]) < 8 else ""
            raise UnsupportedError(f"PyTorch {self._torch.__version__} has no {buffer.dtype}{advice}")
        strides = [stride // dtype.itemsize for stride in buffer.byte_strides]
        try:
            elements = memory.view(dtype)
        except TypeError as error:
            raise UnsupportedError(f"PyTorch has no {buffer.dtype} on {self._device}: {error}") from None
        return elements.as_strided(buffer.shape, strides, (buffer.offset - buffer.start) // dtype.itemsize)


def accelerator() -> str | None:
    """The kind of accelerator that PyTorch finds here, such as `cuda` or `mps`."""
    found = require("torch", "torch").accelerator
    return str(found.current_accelerator().type) if found.is_available() else None


def _has_guard_zones(buffer: Buffer) -> bool:
    """False for a tensor that lies against a guard page, which leaves no zone on that side."""
    return 0 < buffer.offset - buffer.start <= buffer.stop - buffer.last_offset


def _name_results(returned: object, outputs: list[str], must_return: list[str]) -> dict[str, object]:
    """Matches what the function returned to the outputs. It had no way to write `must_return` in place."""
    named: dict[str, object]
    if returned is None:
        named = {}
    elif isinstance(returned, Mapping):
        named = dict(returned)
    elif isinstance(returned, tuple) or (isinstance(returned, list) and len(outputs) > 1):
        names = must_return if len(returned) == len(must_return) else outputs
        if len(returned) != len(names):
            raise NoVerdictError(
                "crash", f"the kernel returned {len(returned)} values for the outputs {outputs}"
            )
        named = dict(zip(names, returned, strict=True))
    else:
        named = {(must_return or outputs)[0]: returned}
    if unknown_names := [name for name in named if name not in outputs]:
        raise NoVerdictError("crash", f"the kernel returned {unknown_names}, but the outputs are {outputs}")
    if missing := [name for name in must_return if name not in named]:
        raise NoVerdictError("crash", f"the kernel must return its output {missing[0]!r}")
    return named


def _copy(value: object) -> Array:
    """Copies a result, which may be a view of a buffer that storing another result will overwrite."""
    try:
        return as_array(value).copy()
    except InputError as error:
        raise NoVerdictError("crash", f"the kernel must return its output: {error}") from None


def _import_function(source: str, entry: str, name: str) -> Callable[..., Any]:
    # A real file, since tracebacks and JIT compilers read a function's source from it.
    path = Path("kernel.py")
    path.write_text(source, encoding="utf-8")
    spec = spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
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
    """Turns any exception into a NoVerdictError whose traceback shows only the kernel's own frames."""
    try:
        yield
    except NoVerdictError:
        raise
    except InputError as error:
        raise NoVerdictError(kind, error.message) from None
    except BaseException as error:
        trace = traceback.TracebackException.from_exception(error)
        internal_files = (
            "contextlib.py",
            "<frozen importlib._bootstrap>",
            "<frozen importlib._bootstrap_external>",
        )
        trace.stack[:] = [
            x
            for x in trace.stack
            if not x.filename.endswith(internal_files) and _PACKAGE not in Path(x.filename).parents
        ]
        message = "".join(trace.format()).replace(f"{Path.cwd()}/", "")
        raise NoVerdictError(kind, message + _IMPORT_HINT * isinstance(error, ModuleNotFoundError)) from None

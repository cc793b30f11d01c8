"""Builds and launches an OpenCL kernel, with its tensors and their guard zones in device memory."""

import contextlib
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from ulpwatch.backends import project
from ulpwatch.backends.arrays import regions
from ulpwatch.backends.base import Call, refuse_arrays
from ulpwatch.errors import ErrorKind, NoVerdictError
from ulpwatch.jsonable import Json

# In order of preference.
_KINDS = {"gpu": cl.device_type.GPU, "accelerator": cl.device_type.ACCELERATOR, "cpu": cl.device_type.CPU}


def kind_of(device: Any) -> str:
    return next((kind for kind, bit in _KINDS.items() if device.type & bit), "other")


def list_devices() -> list[Any]:
    devices = []
    # The loader reports "no platform" and "no device" as errors.
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += platform.get_devices()
    return sorted(devices, key=lambda device: [*_KINDS, "other"].index(kind_of(device)))


def find_device(wanted: str) -> Any:
    """The first device of the kind `wanted`, or else the first whose name or platform contains `wanted`."""
    if not (devices := list_devices()):
        message = "there is no OpenCL device; install a driver, such as Debian's pocl-opencl-icd"
        raise NoVerdictError("infrastructure", message)
    for device in devices:
        names = f"{device.name}\n{device.platform.name}".lower()
        if wanted == kind_of(device) if wanted in _KINDS else wanted in names:
            return device
    present = ", ".join(f"{device.name} ({kind_of(device)})" for device in devices)
    raise NoVerdictError("infrastructure", f"no OpenCL device matches {wanted!r}; there is {present}")


class OpenclKernel:
    def __init__(self, device: Any, kernel: Json, dtype: str) -> None:
        flags = ["-cl-kernel-arg-info", f"-DULPWATCH_{dtype.upper()}", *kernel.get("flags", [])]
        with _failing_as("infrastructure"):
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self._kernel = _build(
            self._context, kernel["source"], kernel["entry"], [*_include_flags(kernel), *flags]
        )
        self.environment = {
            "device": device.name.strip(),
            "driver": f"{device.platform.name} {device.driver_version}",
            "compiler": device.opencl_c_version.strip(),
            "flags": shlex.join(flags),
        }

    def launch(self, call: Call) -> None:
        refuse_arrays(call, "opencl")
        _check_arguments(self._kernel, call)
        host = regions(call)
        with _failing_as("infrastructure"):
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            whole = {start: cl.Buffer(self._context, flags, hostbuf=data) for start, data in host.items()}
            # Aliased names share one sub-buffer, since using two that overlap is undefined behaviour.
            tensors = {
                at.start: whole[at.start].get_sub_region(at.offset - at.start, at.stop - at.offset)
                for at in call.buffers.values()
            }
        with _failing_as("input"):
            self._enqueue(call, tensors)
        with _failing_as("crash"):
            self._queue.finish()
            for start, data in host.items():
                cl.enqueue_copy(self._queue, data, whole[start], is_blocking=True)

    def _enqueue(self, call: Call, tensors: dict[int, Any]) -> None:
        for number, (kind, value) in enumerate(call.arguments):
            argument = tensors[call.buffers[value].start] if kind == "pointer" else np.dtype(kind).type(value)
            self._kernel.set_arg(number, argument)
        size, local = call.sizes["global"], call.sizes.get("local")
        if local and not all(local):
            raise NoVerdictError("input", f"`local` is {local}, but a work-group cannot be empty")
        # Before OpenCL 2.1, an empty range is an error.
        if all(size):
            done = cl.enqueue_nd_range_kernel(self._queue, self._kernel, size, local)
            with _failing_as("crash"):
                done.wait()


def _include_flags(kernel: Json) -> list[str]:
    """The flags are joined into one line, and drivers differ on quoting, so each folder gets a plain name."""
    links = {Path(f"include-{number}"): x for number, x in enumerate(project.search_folders(kernel))}
    for link, folder in links.items():
        link.symlink_to(folder)
    return [f"-I{link}" for link in links]


def _build(context: Any, source: str, entry: str, flags: list[str]) -> Any:
    program = cl.Program(context, source)
    with _failing_as("compile"), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        # Without PyOpenCL's cache, which all projects would share.
        program.build(flags, cache_dir=False)
    print(program.get_build_info(context.devices[0], cl.program_build_info.LOG).strip(), end="")
    if entry not in program.kernel_names.split(";"):
        raise NoVerdictError("compile", f"the source has no kernel {entry!r}")
    return cl.Kernel(program, entry)


def _check_arguments(kernel: Any, call: Call) -> None:
    """Checks the declared types. Drivers check only sizes, and would take an integer's bits for a float."""
    if kernel.num_args != len(call.arguments):
        message = f"the kernel takes {kernel.num_args} arguments, but `args` has {len(call.arguments)}"
        raise NoVerdictError("input", message)
    for number, (kind, _) in enumerate(call.arguments):
        try:
            declared = kernel.get_arg_info(number, cl.kernel_arg_info.TYPE_NAME)
        except cl.Error:
            return
        if not _fits(kind, declared):
            raise NoVerdictError("input", f"args[{number}] is {kind}, but the kernel declares {declared}")


def _fits(kind: str, declared: str) -> bool:
    if kind == "pointer" or declared.endswith("*"):
        return kind == "pointer" and declared.endswith("*")
    # Any other name is a typedef, whose type is unknown.
    built_in = declared in ("float", "double", "int", "uint", "long", "ulong")
    return not built_in or kind.startswith("float") == (declared in ("float", "double"))


@contextlib.contextmanager
def _failing_as(kind: ErrorKind) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise NoVerdictError(
            "infrastructure" if isinstance(error, cl.MemoryError) else kind, str(error)
        ) from None

"""Python kernels: a function that takes the inputs by name and returns the outputs, or fills them in."""

import platform
from collections.abc import Iterator

from ulpwatch.backends.base import Backend, Device, Loaded, check_choice, check_entry, check_text
from ulpwatch.backends.probing import host_environment, try_route
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json

_PROBE = {"source": "def kernel(x): return x + x"}


def load(kernel: Json, dtype: str) -> Loaded:
    # Imported here, so that a C kernel's process starts without NumPy.
    import numpy as np

    from ulpwatch.backends.own_modules import add_search_folders, package_of_source
    from ulpwatch.backends.python_launch import PythonKernel, TorchDevice

    device = TorchDevice(_device(kernel)) if _uses_torch(kernel) else None
    add_search_folders(kernel)
    function = PythonKernel(
        kernel["source"], kernel.get("entry", "kernel"), device, package_of_source(kernel)
    )
    environment = {**host_environment(), "python": platform.python_version(), "numpy": np.__version__}
    environment |= device.environment() if device else {}
    return Loaded(function.launch, environment, function.takes_an_output)


def probe() -> Iterator[Device]:
    from ulpwatch.backends.python_launch import accelerator

    yield try_route(BACKEND, _PROBE)
    yield (on_cpu := try_route(BACKEND, {**_PROBE, "framework": "torch"}))
    if on_cpu.works and (kind := accelerator()):
        yield try_route(BACKEND, {**_PROBE, "framework": "torch", "device": kind})


def route(kernel: Json) -> str:
    if not _uses_torch(kernel):
        return "python"
    kind = _device(kernel).partition(":")[0]
    return "torch" if kind == "cpu" else f"torch-{kind}"


def check(kernel: Json) -> None:
    check_entry(kernel)
    check_choice(kernel, "framework", ("numpy", "torch"))
    check_text(kernel, "device", r"[A-Za-z_]{1,30}(:[0-9]{1,3})?", "a device such as 'cpu' or 'cuda:1'")
    if _device(kernel) != "cpu" and not _uses_torch(kernel):
        raise InputError("NumPy runs only on 'cpu'; set `framework` to 'torch'", "device")


def _uses_torch(kernel: Json) -> bool:
    return str(kernel.get("framework")).lower() == "torch"


def _device(kernel: Json) -> str:
    return str(kernel.get("device", "cpu")).lower()


BACKEND = Backend(
    "python",
    required=("source",),
    optional=("entry", "framework", "device"),
    load=load,
    probe=probe,
    route=route,
    check=check,
    in_host_memory=True,
    language="python",
    loads_shared_objects=True,
)

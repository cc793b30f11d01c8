"""The OpenCL backend's keys, routes and probe. `opencl_launch` builds and runs the kernels."""

import os
from collections.abc import Iterator
from pathlib import Path

from ulpwatch.backends.base import (
    BUILD_FOLDER,
    Backend,
    Device,
    Loaded,
    as_list,
    check_axes,
    check_entry,
    check_text,
)
from ulpwatch.backends.probing import require, try_route
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json

_KINDS = ("gpu", "accelerator", "cpu")
_PROBE = {
    "source": "kernel void twice(global float *x, global float4 *out) { *out = 2 * vload4(0, x); }",
    "entry": "twice",
}


def load(kernel: Json, dtype: str) -> Loaded:
    # Projects must not share a compile cache. The probe starts PoCL earlier, so it keeps the default cache.
    os.environ["POCL_CACHE_DIR"] = str(Path(BUILD_FOLDER, "pocl").absolute())
    require("pyopencl", "pyopencl")
    from ulpwatch.backends.opencl_launch import OpenclKernel, find_device

    built = OpenclKernel(find_device(_device(kernel)), kernel, dtype)
    return Loaded(built.launch, built.environment)


def probe() -> Iterator[Device]:
    require("pyopencl", "pyopencl")
    from ulpwatch.backends.opencl_launch import find_device, kind_of, list_devices

    default_kind = kind_of(find_device(""))
    yield (default := try_route(BACKEND, _PROBE))
    for kind in dict.fromkeys(map(kind_of, list_devices())):
        if kind == default_kind:
            yield default._replace(route=route({"device": kind}))
        elif kind in _KINDS:
            yield try_route(BACKEND, {**_PROBE, "device": kind})


def route(kernel: Json) -> str:
    return f"opencl-{_device(kernel)}" if _device(kernel) in _KINDS else "opencl"


def check(kernel: Json) -> None:
    check_entry(kernel)
    check_text(kernel, "device", r"[ -~]{1,100}", "'gpu', 'accelerator', 'cpu' or part of a device's name")
    check_axes(kernel, "global", 3)
    if "local" in kernel and len(as_list(kernel["local"])) != len(as_list(kernel["global"])):
        raise InputError("expected as many sizes as `global` has", "local")


def _device(kernel: Json) -> str:
    return str(kernel.get("device", "")).lower()


BACKEND = Backend(
    "opencl",
    required=("source", "entry", "args", "global"),
    optional=("local", "flags", "device"),
    load=load,
    probe=probe,
    route=route,
    check=check,
    sizes=("global", "local"),
    compiles=True,
    language="c",
)

"""The CUDA backend's keys and probe. `cuda_launch` compiles and runs the kernels."""

import pickle
import shlex
from pathlib import Path

from ulpwatch.backends import project
from ulpwatch.backends.base import BUILD_FOLDER, Backend, Device, Loaded, check_axes
from ulpwatch.backends.probing import require, try_route
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json

_PACKAGES = (
    "'cuda-bindings==13.*' cuda-pathfinder 'nvidia-cuda-nvrtc==13.*' "
    "'nvidia-cuda-runtime==13.*' 'nvidia-cuda-crt==13.*' 'nvidia-cuda-cccl==13.*'"
)
_PROBE = {
    "source": "__global__ void twice(float *x, float *y) { for (int i = 0; i < 4; i++) y[i] = 2 * x[i]; }",
    "entry": "twice",
}


def load(kernel: Json, dtype: str) -> Loaded:
    require("cuda.bindings.driver", _PACKAGES)
    from ulpwatch.backends.cuda_launch import CudaKernel, compile_kernel, open_device

    architecture, environment = open_device(kernel.get("device", 0))
    if "library" in kernel:
        # PTX is text, which the driver reads up to a NUL.
        image = Path(project.located(kernel["library"])).read_bytes() + b"\0"
        return Loaded(CudaKernel(image, kernel["entry"].encode()).launch, environment)
    cached = Path(BUILD_FOLDER, f"sm_{architecture}.pickle")
    if not cached.exists():
        cached.parent.mkdir(exist_ok=True)
        cached.write_bytes(pickle.dumps(compile_kernel(kernel, dtype, architecture)))
    compiled = pickle.loads(cached.read_bytes())
    environment |= {"compiler": compiled.compiler, "flags": shlex.join(compiled.flags)}
    return Loaded(CudaKernel(compiled.image, compiled.symbol).launch, environment)


def probe() -> list[Device]:
    return [try_route(BACKEND, _PROBE)]


def check(kernel: Json) -> None:
    if "library" in kernel:
        for key in ("source", "include", "flags"):
            if key in kernel:
                raise InputError("`library` is already compiled, so this would have no effect", key)
    elif "source" not in kernel:
        raise InputError("the cuda backend needs this key, or `library`", "source")
    check_axes(kernel, "grid", 3)
    check_axes(kernel, "block", 3)
    check_axes(kernel, "shared_bytes", 1)
    if type(device := kernel.get("device", 0)) is not int or not 0 <= device < 1000:
        raise InputError(f"expected a GPU's number, from 0, got {device!r:.60}", "device")


BACKEND = Backend(
    "cuda",
    required=("entry", "args", "grid", "block"),
    optional=("source", "library", "shared_bytes", "flags", "device"),
    load=load,
    probe=probe,
    check=check,
    sizes=("grid", "block", "shared_bytes"),
    compiles=True,
    language="c",
)

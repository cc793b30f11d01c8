"""Compiles CUDA C++ with NVRTC, which needs no GPU, and launches it through the driver API.

The tensors are copied to device memory and back together with their guard zones.
"""

import ctypes
import itertools
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from ulpwatch.backends import project
from ulpwatch.backends.arrays import regions
from ulpwatch.backends.base import Call, c_values, refuse_arrays
from ulpwatch.errors import ErrorKind, NoVerdictError
from ulpwatch.jsonable import Json

_ARCHITECTURE_FLAGS = ("-arch", "--gpu-architecture")
# From Hopper on, instructions such as wgmma exist only in a target that ends in `a`, such as sm_90a.
_FIRST_SPECIFIC_ARCHITECTURE = 90
# A driver runs machine code from any compiler of its own major version.
_OLDEST_DRIVER = 13000
_DRIVER_NEEDED = "the cuda backend needs an NVIDIA driver for CUDA 13, which is release 580 or later"

_SUCCESS = driver.CUresult.CUDA_SUCCESS
# These blame the same party whichever call returns them.
_ERROR_KINDS: dict[Any, ErrorKind] = {
    driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY: "infrastructure",
    driver.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU: "compile",
    driver.CUresult.CUDA_ERROR_INVALID_IMAGE: "compile",
    driver.CUresult.CUDA_ERROR_INVALID_PTX: "compile",
    driver.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION: "compile",
}
_MAJOR = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_MINOR = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class Compiled(NamedTuple):
    # A cubin, or PTX for the driver to finish.
    image: bytes
    # The entry's mangled name.
    symbol: bytes
    compiler: str
    flags: list[str]


def compile_kernel(kernel: Json, dtype: str, architecture: int) -> Compiled:
    """`architecture` is the compute capability, such as 90."""
    compiler = _nvrtc_version()
    flags = [f"-DULPWATCH_{dtype.upper()}", *kernel.get("flags", [])]
    if not any(flag.startswith(_ARCHITECTURE_FLAGS) for flag in flags):
        flags.append(f"--gpu-architecture={_target_architecture(architecture, compiler)}")
    entry = kernel["entry"].encode()
    # NVRTC looks for quoted headers in the folder that this name has.
    name = project.located(kernel["source_path"]) if "source_path" in kernel else "kernel.cu"
    (program,) = _check_nvrtc(nvrtc.nvrtcCreateProgram(kernel["source"].encode(), name.encode(), 0, [], []))
    try:
        # This finds C++ and extern "C" names alike, and instantiates a template.
        _check_nvrtc(nvrtc.nvrtcAddNameExpression(program, entry))
        _compile(program, [*project.include_flags(kernel), *flags, *_include_flags()])
        (symbol,) = _check_nvrtc(nvrtc.nvrtcGetLoweredName(program, entry))
        image = _read_nvrtc(program, "CUBIN") or _read_nvrtc(program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(image, symbol, compiler, flags)


def _nvrtc_version() -> str:
    try:
        major, minor = _check_nvrtc(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        message = f"cannot load NVRTC ({error}): pip install 'nvidia-cuda-nvrtc==13.*'"
        raise NoVerdictError("infrastructure", message) from None
    return f"NVRTC {major}.{minor}"


def _target_architecture(architecture: int, compiler: str) -> str:
    """Prefers machine code to PTX, since a driver refuses PTX from a compiler newer than itself."""
    (known,) = _check_nvrtc(nvrtc.nvrtcGetSupportedArchs())
    if architecture in known:
        return f"sm_{architecture}{'a' if architecture >= _FIRST_SPECIFIC_ARCHITECTURE else ''}"
    if architecture < min(known):
        message = f"this GPU is sm_{architecture}, and {compiler} needs sm_{min(known)} or later"
        raise NoVerdictError("infrastructure", message)
    return f"compute_{max(older for older in known if older < architecture)}"


def _include_flags() -> list[str]:
    folders = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    # PyTorch brings the runtime's wheel without crt/mma.h, which a toolkit on the machine may have.
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    return [f"--include-path={x}" for x in (*folders, toolkit) if x and Path(x).is_dir()]


def _compile(program: Any, flags: list[str]) -> None:
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = _read_nvrtc(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise NoVerdictError("compile", log or status.name)
    print(log, end="")


def _read_nvrtc(program: Any, product: str) -> bytes:
    (size,) = _check_nvrtc(getattr(nvrtc, f"nvrtcGet{product}Size")(program))
    data = bytearray(size)
    if size:
        _check_nvrtc(getattr(nvrtc, f"nvrtcGet{product}")(program, data))
    return bytes(data)


def _check_nvrtc(reply: tuple[Any, ...]) -> tuple[Any, ...]:
    if reply[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise NoVerdictError("compile", f"NVRTC failed with {reply[0].name}")
    return reply[1:]


def open_device(number: int) -> tuple[int, dict[str, str]]:
    """Makes the GPU current. Returns its compute capability, such as 90, and its description."""
    version = _driver_version()
    _call_driver("infrastructure", "cuInit", 0)
    if number >= (count := _call_driver("infrastructure", "cuDeviceGetCount")):
        message = f"there is no GPU number {number}: the driver finds {count}, numbered from 0"
        raise NoVerdictError("infrastructure", message)
    device = _call_driver("infrastructure", "cuDeviceGet", number)
    context = _call_driver("infrastructure", "cuDevicePrimaryCtxRetain", device)
    _call_driver("infrastructure", "cuCtxSetCurrent", context)
    major, minor = (
        _call_driver("infrastructure", "cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR)
    )
    architecture = 10 * major + minor
    name = _call_driver("infrastructure", "cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    return architecture, {"device": f"{name} (sm_{architecture})", "driver": version}


def _driver_version() -> str:
    """Such as `CUDA 13.0`. Refuses a driver that is missing or too old."""
    try:
        number = _call_driver("infrastructure", "cuDriverGetVersion")
    except RuntimeError as error:
        raise NoVerdictError("infrastructure", f"{_DRIVER_NEEDED}, and cannot load one: {error}") from None
    version = f"CUDA {number // 1000}.{number % 1000 // 10}"
    if number < _OLDEST_DRIVER:
        raise NoVerdictError("infrastructure", f"{_DRIVER_NEEDED}, but this one is for {version}")
    return version


class CudaKernel:
    def __init__(self, image: bytes, symbol: bytes) -> None:
        module = _call_driver("infrastructure", "cuModuleLoadData", image)
        try:
            self._function = _call_driver("compile", "cuModuleGetFunction", module, symbol)
        except NoVerdictError as error:
            hint = 'In PTX or a cubin, `entry` is the mangled name, unless the kernel is extern "C".'
            raise NoVerdictError(error.kind, f"{error.message}, for {symbol.decode()!r}. {hint}") from None
        self._parameter_sizes = _parameter_sizes(self._function)

    def launch(self, call: Call) -> None:
        refuse_arrays(call, "cuda")
        host = regions(call)
        with ExitStack() as allocations:
            pointers = {}
            for start, data in host.items():
                pointers[start] = _call_driver("infrastructure", "cuMemAlloc", data.nbytes)
                allocations.callback(driver.cuMemFree, pointers[start])
                _call_driver("infrastructure", "cuMemcpyHtoD", pointers[start], data.ctypes.data, data.nbytes)
            tensors = {
                name: int(pointers[at.start]) + at.offset - at.start for name, at in call.buffers.items()
            }
            self._run(c_values(call, tensors.__getitem__), call.sizes)
            for start, data in host.items():
                _call_driver("crash", "cuMemcpyDtoH", data.ctypes.data, pointers[start], data.nbytes)

    def _run(self, values: list[Any], sizes: dict[str, list[int]]) -> None:
        # The driver would read past a short list, or past a narrow value.
        if (given := list(map(ctypes.sizeof, values))) != self._parameter_sizes:
            message = f"the kernel's parameters take {self._parameter_sizes} bytes, but `args` take {given}"
            raise NoVerdictError("input", message)
        grid, block = ([*sizes[key], 1, 1][:3] for key in ("grid", "block"))
        # An empty tensor's grid is empty, which the driver refuses.
        if not all(grid):
            return
        (shared,) = sizes.get("shared_bytes", [0])
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        launch = (*grid, *block, shared, driver.CUstream(0), ctypes.addressof(parameters), 0)
        try:
            # Without this, a block gets 48 KiB at most.
            _call_driver("input", "cuFuncSetAttribute", self._function, _SHARED_LIMIT, min(shared, 2**31 - 1))
            _call_driver("input", "cuLaunchKernel", self._function, *launch)
        except NoVerdictError as error:
            # The driver does not say which size it refuses.
            message = f"{error.message}, for grid {grid}, block {block} and shared_bytes {shared}"
            raise NoVerdictError(error.kind, message) from None
        _call_driver("crash", "cuCtxSynchronize")


def _parameter_sizes(function: Any) -> list[int]:
    """The size of each parameter. The driver gives no count, so this asks until it refuses an index."""
    replies = (driver.cuFuncGetParamInfo(function, index) for index in itertools.count())
    return [size for _, _, size in itertools.takewhile(lambda reply: reply[0] == _SUCCESS, replies)]


def _call_driver(kind: ErrorKind, name: str, *arguments: Any) -> Any:
    """Calls the driver, and returns the result if there is one. A failure is a NoVerdictError of `kind`."""
    status, *results = getattr(driver, name)(*arguments)
    if status != _SUCCESS:
        words = (driver.cuGetErrorString(status)[1] or b"unknown").decode()
        raise NoVerdictError(_ERROR_KINDS.get(status, kind), f"{name} failed with {status.name} ({words})")
    return results[0] if results else None

"""Compiles CUDA C++ with NVRTC, which needs no GPU."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from ulpwatch.errors import NoVerdictError
from ulpwatch.jsonable import Json

_ARCHITECTURE_FLAGS = ("-arch", "--gpu-architecture")


class Built(NamedTuple):
    # A cubin, or PTX for the driver to finish.
    image: bytes
    # The entry's mangled name.
    symbol: bytes
    compiler: str
    flags: list[str]


def compile_kernel(kernel: Json, dtype: str, architecture: int) -> Built:
    """`architecture` is the compute capability, such as 90."""
    compiler = _version()
    flags = [f"-DULPWATCH_{dtype.upper()}", *kernel.get("flags", [])]
    if not any(flag.startswith(_ARCHITECTURE_FLAGS) for flag in flags):
        flags.append(f"--gpu-architecture={_target(architecture, compiler)}")
    entry = kernel["entry"].encode()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(kernel["source"].encode(), b"kernel.cu", 0, [], []))
    try:
        # This finds C++ and extern "C" names alike, and instantiates a template.
        _checked(nvrtc.nvrtcAddNameExpression(program, entry))
        _compile(program, [*flags, *_include_flags()])
        (symbol,) = _checked(nvrtc.nvrtcGetLoweredName(program, entry))
        image = _read(program, "CUBIN") or _read(program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Built(image, symbol, compiler, flags)


def _version() -> str:
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        message = f"cannot load NVRTC ({error}): pip install 'ulpwatch[cuda]'"
        raise NoVerdictError("infrastructure", message) from None
    return f"NVRTC {major}.{minor}"


def _target(architecture: int, compiler: str) -> str:
    """Machine code where NVRTC knows the GPU, since a driver refuses PTX from a newer compiler."""
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    if architecture in known:
        return f"sm_{architecture}"
    if architecture < min(known):
        message = f"this GPU is sm_{architecture}, and {compiler} needs sm_{min(known)} or later"
        raise NoVerdictError("infrastructure", message)
    return f"compute_{max(older for older in known if older < architecture)}"


def _include_flags() -> list[str]:
    folders = filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))
    return [f"--include-path={folder}" for folder in folders]


def _compile(program: Any, flags: list[str]) -> None:
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise NoVerdictError("compile", log or status.name)
    print(log, end="")


def _read(program: Any, product: str) -> bytes:
    (size,) = _checked(getattr(nvrtc, f"nvrtcGet{product}Size")(program))
    data = bytearray(size)
    if size:
        _checked(getattr(nvrtc, f"nvrtcGet{product}")(program, data))
    return bytes(data)


def _checked(reply: tuple[Any, ...]) -> tuple[Any, ...]:
    if reply[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise NoVerdictError("compile", f"NVRTC failed with {reply[0].name}")
    return reply[1:]

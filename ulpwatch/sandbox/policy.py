"""What a worker allows a submitted kernel: resource limits, environment variables and visible files."""

import os
import re
import site
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

Isolation = Literal["bubblewrap", "none"]

# The environment variables that a kernel inherits by default.
_SYSTEM = "PATH HOME USER LOGNAME TZ LANG LANGUAGE LC_* LD_LIBRARY_PATH DYLD_LIBRARY_PATH"
_COMPILERS = "CC CXX CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH SDKROOT DEVELOPER_DIR"
_GPUS = "CUDA_* CUBLAS_* CUDNN_* NVIDIA_* ROCM_* ROCR_* ROCBLAS_* HIP_* HSA_* MIOPEN_* GPU_* ZE_* VK_*"
_OPENCL = "OCL_* OPENCL_* POCL_* PYOPENCL_* RUSTICL_*"
_THREADS = "OMP_* GOMP_* KMP_* MKL_* OPENBLAS_* NVPL_*"
_PYTHON = "PYTHON[A-Z]* VIRTUAL_ENV CONDA_PREFIX NPY_* TORCH_* PYTORCH_* ATEN_* TRITON_* GGML_*"
_DEFAULT_VARIABLES = " ".join((_SYSTEM, _COMPILERS, _GPUS, _OPENCL, _THREADS, _PYTHON)).split()
# Vendors' prefixes also cover such names as NVIDIA_API_KEY.
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL")

_MISSING_FILE = re.compile("No such file|ModuleNotFoundError|not found|(cannot|could not) open source file")
_MISSING_FILE_HINT = (
    "This worker's sandbox shows only the system and Python. "
    "If a file is missing that its host has, add the folder to the worker's ULPWATCH_SANDBOX_FOLDERS."
)


@dataclass(frozen=True)
class Limits:
    """Limits on one kernel, together with its compiler and every other process that it starts."""

    memory_bytes: int
    processes: int
    disk_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class Bubblewrap:
    """The installed `bwrap` program, and the host's paths that it shows and hides."""

    program: str
    # Which of `bubblewrap.NEWER_OPTIONS` this version supports.
    newer_options: tuple[str, ...]
    shown: tuple[Path, ...]
    hidden: tuple[Path, ...]
    # Linux refuses a new /proc while something is mounted inside each one that exists. A sandbox then gets
    # only the files that describe the machine, and no process's folder.
    mounts_proc: bool = True


@dataclass(frozen=True)
class Sandbox:
    """Without bubblewrap only the limits and the filter on variables apply, which stop only mistakes."""

    limits: Limits
    # Names or patterns of further environment variables to pass on.
    variables: tuple[str, ...]
    bubblewrap: Bubblewrap | None

    @property
    def isolation(self) -> Isolation:
        return "bubblewrap" if self.bubblewrap else "none"

    def environment(self, folder: Path) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if self._is_inherited(name, value)}
        if self.bubblewrap:
            # Python finds the user's own packages from HOME.
            inherited |= {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
        return {**inherited, "TMPDIR": str(folder)}

    def explained(self, message: str, log: str = "") -> str:
        """Adds a hint to an error's message if the sandbox may have hidden a file that was needed."""
        if self.bubblewrap and _MISSING_FILE.search(message + log):
            return f"{message}\n{_MISSING_FILE_HINT}"
        return message

    def _is_inherited(self, name: str, value: str) -> bool:
        if _matches(name, self.variables):
            return not name.upper().startswith("ULPWATCH_")
        return _matches(name, _DEFAULT_VARIABLES) and not _SECRET_NAME.search(name) and "://" not in value


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

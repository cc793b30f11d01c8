"""Verifies device kernels against CPU references.

The names in `__all__` are public. docs/development.md has the layout of the rest.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ulpwatch.api import (
        assert_close,
        assert_kernel,
        assert_model,
        assert_op,
        compare,
        verify,
        verify_kernel,
        verify_model,
    )
    from ulpwatch.errors import InputError
    from ulpwatch.hook import CpuCompare
    from ulpwatch.report.model import Report
    from ulpwatch.tensors.files import load

__version__ = "0.1.0"
__all__ = [
    "CpuCompare",
    "InputError",
    "Report",
    "assert_close",
    "assert_kernel",
    "assert_model",
    "assert_op",
    "compare",
    "ggml",
    "load",
    "plugins",
    "tensile",
    "tosa",
    "verify",
    "verify_kernel",
    "verify_model",
]

# Imported on first use, so that `ulpwatch --help` and a kernel's process start without NumPy.
_MODULE_OF = {
    "CpuCompare": "hook",
    "InputError": "errors",
    "Report": "report.model",
    "assert_close": "api",
    "assert_kernel": "api",
    "assert_model": "api",
    "assert_op": "api",
    "compare": "api",
    "load": "tensors.files",
    "verify": "api",
    "verify_kernel": "api",
    "verify_model": "api",
}


def __getattr__(name: str) -> Any:
    if name in __all__ and name not in _MODULE_OF:
        return import_module(f"ulpwatch.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ulpwatch' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"ulpwatch.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__

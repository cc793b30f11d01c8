"""The backends, by name. docs/reference/backends.md describes each."""

from ulpwatch.backends import c, command, cuda, ggml, opencl, python
from ulpwatch.registry import Registry

_BUILT_IN = (c, python, opencl, cuda, ggml, command)

BACKENDS = Registry("ulpwatch.backends", {module.BACKEND.name: module.BACKEND for module in _BUILT_IN})

"""The backends, by name. docs/backends.md describes each."""

from ulpwatch.backends import c, python
from ulpwatch.registry import Registry

BACKENDS = Registry("ulpwatch.backends", {backend.name: backend for backend in (c.BACKEND, python.BACKEND)})

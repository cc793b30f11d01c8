"""The backends, by name. docs/backends.md describes each."""

from ulpwatch.backends import c, python

BACKENDS = {backend.name: backend for backend in (c.BACKEND, python.BACKEND)}

"""The backends, which compile and launch kernels.

To add one, write `NAME.py` with a `BACKEND` (see `base.Backend`, and `c.py` for an example) and list it
below. Every kernel's process imports all of these, so whatever needs NumPy or a vendor's package goes in
`NAME_launch.py`, which `load` imports.
"""

from ulpwatch.backends import c, command, cuda, ggml, opencl, python
from ulpwatch.registry import Registry

_BUILT_IN = (c, python, opencl, cuda, ggml, command)

BACKENDS = Registry("ulpwatch.backends", {module.BACKEND.name: module.BACKEND for module in _BUILT_IN})

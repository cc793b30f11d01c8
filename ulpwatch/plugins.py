"""What a package needs to add an op, a rule or a backend. docs/guides/plugins.md shows how."""

from ulpwatch.backends.base import Backend, Call, Device, Loaded
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.ops.base import Op
from ulpwatch.rules.base import ElementRule

__all__ = ["Backend", "Call", "Device", "ElementRule", "Loaded", "NoVerdictError", "Op", "UnsupportedError"]

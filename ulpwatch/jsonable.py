"""JSON has no NaN, infinity or complex number, so they travel as strings and pairs."""

import math
from typing import Any

Json = dict[str, Any]
_PLAIN_TYPES = frozenset({str, int, bool, type(None)})


def jsonable(value: Any) -> Any:
    """Copies `value` with non-finite floats as "NaN", "Infinity" or "-Infinity", and complex as [re, im]."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        # Most of a report's values are plain, and a call for each would double the time.
        return {key: x if type(x) in _PLAIN_TYPES else jsonable(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, complex):
        return [jsonable(value.real), jsonable(value.imag)]
    return value

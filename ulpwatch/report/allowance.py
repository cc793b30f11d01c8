"""How much of its allowance a result used. It reads the JSON form of a report."""

import math

from ulpwatch.jsonable import Json


def tolerance_used(report: Json) -> float | None:
    """The largest of its checks' values, each as a share of its limit."""
    shares = (defined(_share_of_limit(check)) for check in report["checks"])
    return max((share for share in shares if share is not None), default=None)


def defined(figure: float | str | None) -> float | None:
    """A report's figure as a float, or None if it is missing or NaN."""
    return None if figure is None or math.isnan(float(figure)) else float(figure)


def _share_of_limit(check: Json) -> float | None:
    """A failure with no finite share is infinite."""
    value, limit = defined(check["value"]), defined(check["limit"])
    if value is None or limit is None:
        return None if check["passed"] else math.inf
    if "min" in check["params"]:
        value, limit = 1 - value, 1 - limit
    share = value / limit if limit else 0.0
    return share if check["passed"] or share >= 1 else math.inf

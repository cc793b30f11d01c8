"""One colour scale for the share of its tolerance that a result uses. app/static/usage.css draws it."""

import math
from bisect import bisect_right

_STEPS = (0.01, 0.1, 0.5, 0.8)
_WITHOUT_SHARE = {"failed": "failed", "error": "error", "queued": "waiting", "running": "waiting"}


def usage_class(status: str, tolerance_used: float | None) -> str:
    """The status decides: a stray write fails with a small share, and some rules pass with a large one."""
    if status != "passed":
        return f"usage usage-{_WITHOUT_SHARE.get(status, 'none')}"
    return f"usage usage-{'passed' if tolerance_used is None else bisect_right(_STEPS, tolerance_used)}"


def usage_figure(tolerance_used: float | None) -> str:
    """For a cell, with 1 as the limit. Rounding never carries a share across it."""
    if tolerance_used is None:
        return ""
    if math.isinf(tolerance_used):
        return "∞"
    if tolerance_used >= 1e4:
        return f"{tolerance_used:.0e}".replace("e+0", "e").replace("e+", "e")
    if tolerance_used >= 10 or tolerance_used == 0:
        return f"{tolerance_used:,.0f}"
    if tolerance_used < 0.01:
        return "<0.01"
    hundredths = round(100 * tolerance_used, 9)
    return f"{(math.ceil(hundredths) if tolerance_used > 1 else math.floor(hundredths)) / 100:.2f}"

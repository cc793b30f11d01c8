"""How often each caller may ask. The counts are those of one API process."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

FAILURES_PER_MINUTE = 60
_REMEMBERED_CALLERS = 20_000
_MINUTE_S = 60


class RateLimit:
    """A caller may spend a minute's allowance at once, and earns it back evenly. Not for threads."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_minute = per_minute
        self._clock = clock
        # What each caller had left, and when. The longest unseen comes first.
        self._left: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def spend(self, caller: Hashable) -> float:
        """Returns 0, or else the seconds to wait. A refusal costs nothing, so waiting that long is enough."""
        now, per_second = self._clock(), self.per_minute / _MINUTE_S
        left, then = self._left.pop(caller, (self.per_minute, now))
        left = min(self.per_minute, left + (now - then) * per_second)
        self._left[caller] = left - 1 if left >= 1 else left, now
        if len(self._left) > _REMEMBERED_CALLERS:
            self._left.popitem(last=False)
        return max(0, 1 - left) / per_second

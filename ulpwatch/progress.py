"""How a running case reports its current step to the process that enforces its time limit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Step(NamedTuple):
    # Words for a timeout's message, which completes "the case was ...".
    activity: str = "starting"
    # Whether this time counts towards the limit.
    timed: bool = False
    # If set, the clock starts again from this many seconds.
    limit_s: float | None = None


class Progress:
    """Sends each new step to `listener`. Without a listener it does nothing."""

    def __init__(self) -> None:
        self.listener: Callable[[Step], object] | None = None
        self._step = Step()

    def begin(self, activity: str, limit_s: float | None = None, timed: bool = True) -> None:
        self._move_to(Step(activity, timed, limit_s))

    @contextmanager
    def untimed(self, activity: str) -> Iterator[None]:
        """Stops the clock during work that has its own limit, or whose slowness is not the case's fault."""
        before = self._step._replace(limit_s=None)
        self._move_to(Step(activity))
        try:
            yield
        finally:
            self._move_to(before)

    def _move_to(self, step: Step) -> None:
        if self.listener:
            self._step = step
            self.listener(step)


# One instance is enough, since a case process runs one case at a time.
progress = Progress()

"""When a command must have stopped. SIGTERM gives it the grace period, and Ctrl-C none."""

import contextlib
import math
import signal
import threading
import time
from pathlib import Path
from types import FrameType

STOPPING_FILE = "stopping"


class Shutdown:
    def __init__(self, grace_s: float) -> None:
        self.begun = threading.Event()
        # Made as the signal comes, to tell the slots to claim nothing more.
        self.flag: Path | None = None
        self._grace_s = grace_s
        self._deadline = math.inf

    @property
    def remaining_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def begin(self, number: int = signal.SIGINT) -> bool:
        """Returns whether this was the first request. A later one can only bring the deadline nearer."""
        first = self._deadline == math.inf
        grace_s = self._grace_s if number == signal.SIGTERM else 0
        self._deadline = min(self._deadline, time.monotonic() + grace_s)
        if first:
            if self.flag:
                # On a full disk, they go on until the deadline.
                with contextlib.suppress(OSError):
                    self.flag.touch()
            self.begun.set()
        return first

    def catch_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt_once)

    def _interrupt_once(self, number: int, _: FrameType | None) -> None:
        """A second signal must not cut the clean-up short."""
        if self.begin(number):
            raise KeyboardInterrupt

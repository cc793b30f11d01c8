"""Waiting out an outage."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from ulpwatch_server.db.outages import outage_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

# About ten minutes of pauses. There is an end because a case may itself be what fills the disk.
FREE_TRIES = 25
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 30
# Short, since a finished result is waiting and a try costs next to nothing.
_LONGEST_DATABASE_PAUSE_S = 2


def pause_s(tries: int) -> float:
    return min(_FIRST_PAUSE_S * 2.0 ** (min(tries, FREE_TRIES) - 1), _LONGEST_PAUSE_S)


def patiently(transaction: Callable[[], T], errors: type[Exception] = Exception) -> T:
    """Repeats it until the database is back. It must be safe to repeat, as a commit's answer can be lost."""
    tries = itertools.count(1)
    while True:
        try:
            return transaction()
        except errors as error:
            if not outage_of(error):
                raise
            logger.warning("Waiting for the database: %s", getattr(error, "orig", error))
        time.sleep(min(pause_s(next(tries)), _LONGEST_DATABASE_PAUSE_S))

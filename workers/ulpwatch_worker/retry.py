"""Backoff and retries during an outage of the database or the storage."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from ulpwatch_server.db.outages import outage_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A case is retried this often, for about ten minutes, before an outage costs it an attempt. There is a limit
# because the case itself may be what fills the disk.
MAX_OUTAGE_RETRIES = 25
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 30
# Short, since a finished result is waiting and a retry is cheap.
_LONGEST_DATABASE_PAUSE_S = 2


def backoff_s(tries: int) -> float:
    return min(_FIRST_PAUSE_S * 2.0 ** (min(tries, MAX_OUTAGE_RETRIES) - 1), _LONGEST_PAUSE_S)


def retry_during_outage(transaction: Callable[[], T], errors: type[Exception] = Exception) -> T:
    """Repeats a transaction until the database is back.

    It must be safe to repeat, since a commit can succeed and its acknowledgement be lost.
    """
    tries = itertools.count(1)
    while True:
        try:
            return transaction()
        except errors as error:
            if not outage_of(error):
                raise
            logger.warning("Waiting for the database: %s", getattr(error, "orig", error))
        time.sleep(min(backoff_s(next(tries)), _LONGEST_DATABASE_PAUSE_S))

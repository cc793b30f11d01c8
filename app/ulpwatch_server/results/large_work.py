"""Keeps a request about a large result from taking the API's memory or a thread for good."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import TypeVar

from fastapi import HTTPException

from ulpwatch import host_memory
from ulpwatch.errors import InputError
from ulpwatch.execution.case_process import CaseProcess, Save
from ulpwatch.progress import progress

T = TypeVar("T")

# Even attention on fewer elements takes only seconds.
_SMALL_ELEMENTS = 2**15
_SMALL_INPUT_ELEMENTS = 2**22
# An input is drawn in float64, and rounding it to a narrow dtype takes several such arrays.
_BYTES_PER_DRAWN_ELEMENT = 48
_generating = threading.Lock()


class _Caller:
    def __init__(self, _: Save) -> None:
        pass

    def run(self, work: Callable[[], T], limit_s: float) -> T | Exception:
        progress.begin("computing the reference", limit_s)
        try:
            return work()
        except InputError as error:
            return error


def run_limited(work: Callable[[], T], elements: int, limit_s: float) -> T:
    """Large work is pickled to a case process, and raises CaseKilledError if it passes a limit."""
    if elements <= _SMALL_ELEMENTS:
        return work()
    with closing(CaseProcess(_Caller)) as process:
        result: T | Exception = process.call("run", work, limit_s)
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def room_to_generate(elements: int) -> Iterator[None]:
    """Large inputs are made one at a time, and only if they fit."""
    if elements <= _SMALL_INPUT_ELEMENTS:
        yield
        return
    if not _generating.acquire(blocking=False):
        raise _unavailable("The server is making another large input.")
    try:
        needed, free = elements * _BYTES_PER_DRAWN_ELEMENT, host_memory.available_bytes()
        if needed > free:
            raise _unavailable(
                f"Making this input takes {needed >> 20:,} MiB, and {free >> 20:,} MiB are free."
            )
        yield
    finally:
        _generating.release()


def _unavailable(reason: str) -> HTTPException:
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, f"{reason} Try again later.", {"Retry-After": "5"})

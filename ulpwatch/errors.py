"""The errors that users see, and helpers that make each one name its true cause."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, TypeVar

T = TypeVar("T")
ErrorKind = Literal["compile", "crash", "timeout", "input", "reference", "infrastructure"]
# A compiler that runs out of space deletes its temporary files, so a full disk seldom has none free.
_LEAST_FREE_BYTES = 2**20


class InputError(ValueError):
    """A bad argument, case or file. `field` says where, as in `cases[0].inputs.a.shape`."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class MismatchError(InputError, AssertionError):
    """Actual and expected differ in shape or in their members. An assertion treats that as a failure."""


class NoVerdictError(Exception):
    """A case ended before its output could be judged."""

    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message


class ServerError(Exception):
    """The server could not be reached, or refused a request."""


class UnsupportedError(Exception):
    """A backend declines this op or dtype."""


@contextmanager
def within(field: str) -> Iterator[None]:
    """Prefixes `field` to the field of any InputError that the block raises."""
    try:
        yield
    except InputError as error:
        separator = "." if error.field and not error.field.startswith("[") else ""
        error.field = field + separator + error.field
        raise


def unknown(kind: str, name: object, known: Collection[str]) -> str:
    """The message for a name that is not among `known`, with a guess at what was meant."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    likely = get_close_matches(str(name)[:100].lower(), by_lower_case, n=1)
    hint = f" Did you mean {by_lower_case[likely[0]]!r}?" if likely else ""
    choices = f"Choose from: {', '.join(known)}." if known else "There are none here."
    return f"unknown {kind} {name!r:.100}.{hint} {choices}"


def look_up(kind: str, name: object, known: Mapping[str, T]) -> T:
    """Finds a name in any letter case, or raises InputError. The keys of `known` are in lower case."""
    if isinstance(name, str) and name.lower() in known:
        return known[name.lower()]
    raise InputError(unknown(kind, name, known))


def says_disk_is_full(message: str) -> bool:
    """Goes by the message's text, since no errno survives a compiler or a child process."""
    return any(os.strerror(code) in message for code in (errno.ENOSPC, errno.EDQUOT))


def has_room(folder: Path) -> bool:
    return shutil.disk_usage(folder).free >= _LEAST_FREE_BYTES


def require_room(folder: Path, complaint: str) -> None:
    """Raises OSError if a process in `folder` may have failed for a full disk, so that it is not blamed."""
    if says_disk_is_full(complaint) or not has_room(folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))

"""Parses the replies and output of a kernel's process.

A kernel can forge any of it, so everything is bounded and checked.
"""

import json
from typing import cast, get_args

from ulpwatch.errors import ErrorKind, NoVerdictError, UnsupportedError
from ulpwatch.jsonable import Json

MAX_LOG_BYTES = 2**16
MAX_REPLY_BYTES = 2**20
_MAX_MESSAGE_LENGTH = MAX_LOG_BYTES + 100
_MAX_ENVIRONMENT_BYTES = 2**18
_MAX_SECONDS = 10**6


class Log:
    """Keeps the start and the end of what a kernel prints, however much that is."""

    def __init__(self) -> None:
        self._data = b""
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._data += data
        if (excess := len(self._data) - MAX_LOG_BYTES) > 0:
            self._data = self._data[: MAX_LOG_BYTES // 2] + self._data[MAX_LOG_BYTES // 2 + excess :]
            self._dropped += excess

    def __str__(self) -> str:
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        text = self._data[: MAX_LOG_BYTES // 2] + gap + self._data[MAX_LOG_BYTES // 2 :]
        return storable(text.decode(errors="replace"))


def truncated(message: str) -> str:
    """A message cut to the size of a log."""
    log = Log()
    log.add(message.strip().encode(errors="replace"))
    return str(log)


def storable(text: str) -> str:
    """Replaces NUL, which PostgreSQL cannot store as text, and lone surrogates, which no database can."""
    return text.encode(errors="replace").decode().replace("\0", "\N{REPLACEMENT CHARACTER}")


def read_reply(line: bytes, launching: bool) -> Json:
    """Parses the reply to a load or a launch. If it reports an error, raises that error."""
    try:
        reply = json.loads(line)
    except (ValueError, RecursionError):
        raise garbled_reply() from None
    match reply:
        case {"error": str(kind), "message": str(message)} if kind in get_args(ErrorKind):
            raise NoVerdictError(cast(ErrorKind, kind), storable(message[:_MAX_MESSAGE_LENGTH]))
        case {"unsupported": str(message)}:
            raise UnsupportedError(storable(message[:_MAX_MESSAGE_LENGTH]))
        case {"seconds": float(seconds), "writes_output": bool(writes_output)} if launching:
            if 0 <= seconds < _MAX_SECONDS:
                return {"seconds": seconds, "writes_output": writes_output}
        case {"environment": dict(found)} if not launching and len(line) <= _MAX_ENVIRONMENT_BYTES:
            return {"environment": {storable(key): storable(str(value)) for key, value in found.items()}}
    raise garbled_reply()


def garbled_reply() -> NoVerdictError:
    return NoVerdictError("crash", "the kernel's process sent a garbled reply; did it write to a stray file?")

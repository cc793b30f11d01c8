"""What comes back from a kernel's process. The kernel can write any of it, so all is bounded and checked."""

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
        self._kept = b""
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - MAX_LOG_BYTES) > 0:
            self._kept = self._kept[: MAX_LOG_BYTES // 2] + self._kept[MAX_LOG_BYTES // 2 + excess :]
            self._dropped += excess

    def __str__(self) -> str:
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        text = self._kept[: MAX_LOG_BYTES // 2] + gap + self._kept[MAX_LOG_BYTES // 2 :]
        return storable(text.decode(errors="replace"))


def shortened(message: str) -> str:
    log = Log()
    log.add(message.strip().encode(errors="replace"))
    return str(log)


def storable(text: str) -> str:
    """PostgreSQL stores no NUL in text, and no database half of a surrogate pair."""
    return text.encode(errors="replace").decode().replace("\0", "\N{REPLACEMENT CHARACTER}")


def read_reply(line: bytes, to_a_launch: bool) -> Json:
    """Raises the error that the reply tells of."""
    try:
        reply = json.loads(line)
    except (ValueError, RecursionError):
        raise garbled() from None
    match reply:
        case {"error": str(kind), "message": str(message)} if kind in get_args(ErrorKind):
            raise NoVerdictError(cast(ErrorKind, kind), storable(message[:_MAX_MESSAGE_LENGTH]))
        case {"unsupported": str(message)}:
            raise UnsupportedError(storable(message[:_MAX_MESSAGE_LENGTH]))
        case {"seconds": float(seconds), "writes_output": bool(writes_output)} if to_a_launch:
            if 0 <= seconds < _MAX_SECONDS:
                return {"seconds": seconds, "writes_output": writes_output}
        case {"environment": dict(found)} if not to_a_launch and len(line) <= _MAX_ENVIRONMENT_BYTES:
            return {"environment": {storable(key): storable(str(value)) for key, value in found.items()}}
    raise garbled()


def garbled() -> NoVerdictError:
    return NoVerdictError("crash", "the kernel's process sent a garbled reply; did it write to a stray file?")

"""The default data folder of `ulpwatch serve`, where a client on the same host finds the token."""

import contextlib
import os
from pathlib import Path

TOKEN_FILE = "token"
# The state of a listening socket in /proc/net/tcp.
_LISTENING = "0A"


def default_data_folder() -> Path:
    if chosen := os.environ.get("ULPWATCH_DATA"):
        return Path(chosen)
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "ulpwatch"


def is_loopback(host: str) -> bool:
    import ipaddress

    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def local_listeners(port: int) -> set[int]:
    """The ids of the users who listen on this local port. Always empty except on Linux."""
    users = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows = [line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:]]
            users |= {int(row[7]) for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")}
    return users

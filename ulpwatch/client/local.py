"""The default data folder of `ulpwatch serve`, where a client on the same host finds the token."""

import os
from pathlib import Path

TOKEN_FILE = "token"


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

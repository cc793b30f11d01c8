"""Host names, as a Host header and ULPWATCH_ALLOWED_HOSTS give them."""

import re

from ulpwatch.errors import InputError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::([0-9]{1,5}))?")


def host_name(text: str) -> str | None:
    """In lower case, and without a port, brackets or a final dot."""
    parts = _HOST.fullmatch(text.lower())
    return (parts[1] or parts[2].removesuffix(".")) if parts and int(parts[3] or 0) < 2**16 else None


def host_names(listed: str | tuple[str, ...]) -> tuple[str, ...]:
    names = []
    for text in listed.replace(",", " ").split() if isinstance(listed, str) else listed:
        name = host_name(re.sub(r"(?i)^https?://|/$", "", text)) or host_name(f"[{text}]")
        if not name:
            raise InputError(f"{text!r} is not a host's name or address; list each, with commas between")
        names.append(name)
    return tuple(names)

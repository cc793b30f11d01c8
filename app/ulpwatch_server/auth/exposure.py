"""Decides whether a request is local, and so may read without a sign-in, and checks its Host header."""

import os
import socket
import struct
import sys
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from fastapi import HTTPException, Request

from ulpwatch.client.data_folder import is_loopback
from ulpwatch_server.settings import Settings, host_name

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")
# From linux/netlink.h and linux/sock_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 2**32 - 1
# Past the message's header, in struct inet_diag_msg.
_UID_OFFSET = 16 + 64


@dataclass(frozen=True)
class Exposure:
    # Whether only this host reaches the server, so that a local request needs no sign-in to read.
    is_open: bool
    hosts: tuple[str, ...]

    @classmethod
    def of(cls, settings: Settings, listens_on: str) -> Self:
        local = all(map(is_loopback, [listens_on, *settings.allowed_hosts]))
        return cls(local and not settings.require_sign_in, settings.allowed_hosts)

    def is_open_to(self, request: Request) -> bool:
        return self.is_open and not _is_forwarded(request)

    def check_host(self, request: Request) -> None:
        """Guards against DNS rebinding: another site can point its name at this address, and then read it."""
        given = request.headers.get("host")
        if given is None:
            # No browser leaves it out, but some health checks do.
            return
        if not (name := host_name(given)):
            raise HTTPException(HTTPStatus.BAD_REQUEST, "The Host header is not a host's name or address.")
        reached, _ = request.scope.get("server") or (None, None)
        # Such a site has no cookie of ours, so it gains nothing where reading needs one.
        harmless = not self.hosts or request.scope["path"] == "/healthz"
        known = is_loopback(name) or name == reached or name in self.hosts
        if not (known or (harmless and not self.is_open_to(request))):
            raise HTTPException(
                HTTPStatus.BAD_REQUEST,
                f"This server does not answer to the name {name!r:.200}. Add it to ULPWATCH_ALLOWED_HOSTS.",
            )


def _is_forwarded(request: Request) -> bool:
    """Whether the request came through a proxy.

    Most proxies add a header, but nginx's bare `proxy_pass` adds none. Before 1.29.7 it speaks HTTP/1.0,
    which today's clients do not. After that, only its user gives it away. Root counts as local, since it can
    read the data folder anyway and proxies drop its rights.
    """
    if request.scope["http_version"] == "1.0":
        return True
    if any(name.startswith(_PROXY_HEADERS) for name in request.headers):
        return True
    return _peer_user(request) not in (None, 0, os.geteuid())


def _peer_user(request: Request) -> int | None:
    """Returns the user who owns the other end of a loopback connection, or None if that is unknown."""
    peer, own = request.scope.get("client"), request.scope.get("server")
    if sys.platform != "linux" or not (peer and own):
        return None
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    try:
        # A netlink query for one socket takes microseconds, and reading /proc/net/tcp milliseconds.
        addresses = (socket.inet_pton(family, end[0]) for end in (peer, own))
        query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
        query += struct.pack("!HH16s16sIII", peer[1], own[1], *addresses, 0, _ANY, _ANY)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
            link.send(struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + query)
            answer = link.recv(4096)
    except OSError:
        return None
    found = struct.unpack_from("=4xH", answer)[0] == _SOCK_DIAG_BY_FAMILY
    return int(struct.unpack_from("=I", answer, _UID_OFFSET)[0]) if found else None

"""Runs Apprise in a process of its own, whose log and errors are thrown away.

Apprise, and the libraries that its plugins use, log whole addresses. Only words that are chosen here come
back. A process can also be ended, however a receiver stalls.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

from ulpwatch.processes import environment_without_settings

TIME_LIMIT_S = 60
# Apprise waits 4 s for a reply. A receiver that is only slower has the message, and a retry would repeat it.
_REPLY_WAIT_S = 45


class AppriseFailedError(Exception):
    """The process gave no answer."""


def service_names(urls: Sequence[str]) -> list[str | None]:
    """Returns the service that each URL names, such as Slack, or None where Apprise cannot use the URL."""
    return list(_call("identify", urls=urls)) if urls else []


def send(url: str, title: str, body: str, kind: str) -> str | None:
    """Returns why the message was not delivered, or None if it was."""
    try:
        failure: str | None = _call("send", url=url, title=title, body=body, kind=kind)
    except AppriseFailedError as error:
        return str(error)
    return failure


def _call(action: str, **arguments: object) -> Any:
    # The addresses go through a pipe, since any user of this host can read a command line.
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, action],
        input=json.dumps(arguments).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment_without_settings(),
        # Ctrl-C must not cut a delivery short.
        start_new_session=True,
    )
    with suppress(ValueError):
        return json.loads(done.stdout)
    if done.returncode == -signal.SIGALRM:
        raise AppriseFailedError(f"there was no answer in {TIME_LIMIT_S} s")
    raise AppriseFailedError(f"Apprise ended with status {done.returncode}")


def _plugin(url: str) -> Any:
    from apprise import Apprise

    # Some plugins' parsers raise, where most return None.
    with suppress(Exception):
        return Apprise.instantiate(url)
    return None


def _identify(urls: list[str]) -> list[str | None]:
    return [None if plugin is None else str(plugin.service_name) for plugin in map(_plugin, urls)]


def _send(url: str, title: str, body: str, kind: str) -> str | None:
    from apprise import Apprise, OverflowMode

    if (plugin := _plugin(url)) is None:
        return "Apprise no longer understands this address"
    if "rto=" not in url:
        plugin.socket_read_timeout = _REPLY_WAIT_S
    # A service with a short limit would refuse the whole message.
    if plugin.overflow_mode == OverflowMode.UPSTREAM:
        plugin.overflow_mode = OverflowMode.TRUNCATE
    if result := Apprise(plugin).notify(body, title, kind, body_format="text"):
        return None
    log = "\n".join(entry.message for entry in result.logs())
    if status := re.search(r"\berror=([1-5]\d\d)\b", log):
        return f"the receiver answered with HTTP status {status[1]}"
    return "the connection failed or timed out" if "connection error" in log.lower() else "Apprise gave up"


def _main() -> None:
    # It ends itself, so that the limit holds even if the server is killed.
    signal.alarm(TIME_LIMIT_S)
    with redirect_stdout(sys.stderr):
        answer = (_send if sys.argv[1] == "send" else _identify)(**json.load(sys.stdin))
    print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _main()

"""The log of the service's processes: warnings as text, or every request and result as JSON lines."""

import json
import logging
import re
import secrets
import time
from contextvars import ContextVar
from datetime import UTC, datetime

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ulpwatch_server.settings import Settings

logger = logging.getLogger(__name__)

_SECRETS = (
    # Up to the last @, since people leave one in a password unescaped.
    re.compile(r"(://[^\s:/@]*:)\S+(?=@)"),
    re.compile(r"(password=|\bBearer )[^\s&'\"]+", re.IGNORECASE),
    re.compile(r"(ulpw_)[\w-]+"),
)
_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def without_secrets(text: str, settings: Settings) -> str:
    """Masks passwords and tokens."""
    for pattern in _SECRETS:
        text = pattern.sub(r"\1***", text)
    return text.replace(settings.admin_token.get_secret_value(), "***") if settings.admin_token else text


def start_logging(settings: Settings) -> None:
    as_json = settings.log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(settings) if as_json else _Text(settings))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(as_json)
    for package in ("ulpwatch_server", "ulpwatch_worker"):
        logging.getLogger(package).setLevel(logging.INFO if as_json else logging.WARNING)


def event_fields(event: str, **fields: object) -> dict[str, object]:
    """Returns the `extra` of a log record, whose fields the JSON format prints."""
    return {"fields": {"event": event, **fields}}


class _Text(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        return without_secrets(super().format(record), self._settings)


class _JsonLines(_Text):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": _request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps(
            {
                key: without_secrets(value, self._settings) if isinstance(value, str) else value
                for key, value in line.items()
                if value is not None
            }
        )


class RequestLog:
    """Middleware that logs each request. It wraps the whole application, so that it sees a 500 too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, started, status = secrets.token_hex(8), time.monotonic(), None
        _request_id.set(request_id)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            _log_request(scope, status, time.monotonic() - started)


def _log_request(scope: Scope, status: int | None, seconds: float) -> None:
    """Leaves out the query and the headers, where a client may have put a token."""
    method, path = scope["method"], scope["path"]
    fields = event_fields(
        "request",
        method=method,
        path=path,
        status=status,
        seconds=round(seconds, 4),
        client=scope["client"][0] if scope.get("client") else None,
        token_name=scope.get("state", {}).get("token_name"),
        **{name: value for name, value in scope.get("path_params", {}).items() if name.endswith("_id")},
    )
    logger.info("%s %s %s", method, path, status, extra=fields)

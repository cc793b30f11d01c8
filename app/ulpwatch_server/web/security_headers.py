"""Adds the security and caching headers to every response, and tells templates the page's address."""

from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ulpwatch.html.rendering import Viewer, current_viewer

# Names, logs and sources come from users. Should one ever escape as markup, it still could not run.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; object-src 'none'; "
        "form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class AppWithSecurityHeaders(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Wraps the whole stack, since middleware that is added the usual way never sees a 500."""
        return _SecurityHeaders(super().build_middleware_stack())


class _SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if not scope["path"].startswith("/static/"):
                    headers.setdefault("Cache-Control", "private, no-cache")
                    headers.add_vary_header("Authorization, Cookie")
            await send(message)

        if scope["type"] == "http":
            query = scope["query_string"].decode("latin-1")
            address = scope["raw_path"].decode("latin-1") + (f"?{query}" if query else "")
            current_viewer.set(Viewer(address=address if scope["method"] == "GET" else "/"))
        await self._app(scope, receive, send_with_headers)

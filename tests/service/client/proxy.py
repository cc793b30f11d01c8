"""A proxy on loopback that stands between a client and a real server, and misbehaves on request."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx


@contextmanager
def proxy(server, interfere):
    """`interfere(request, forward)` gives the response, or None to hang up. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            headers = {key: x for key, x in self.headers.items() if key != "Transfer-Encoding"}
            request = httpx.Request(
                self.command, server.url + self.path, headers=headers, content=self.body()
            )
            response = interfere(request, lambda: server.api.send(request))
            if response is not None:
                self.send_response_only(response.status_code)
                for key, value in response.headers.items():
                    self.send_header(key, value)
                self.end_headers()
                self.wfile.write(response.content)

        def body(self):
            if "Transfer-Encoding" not in self.headers:
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            content = b""
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                content += chunk
            return content

        do_GET = do_HEAD = do_POST = relay  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}"
        finally:
            listening.shutdown()

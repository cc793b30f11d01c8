"""uvicorn, with our log and our shutdown."""

import math
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from ulpwatch_server.logs import RequestLog
from ulpwatch_worker.shutdown import Shutdown

_REQUESTS_AFTER_CTRL_C_S = 3


class HttpServer(uvicorn.Server):
    """Shares the signals that uvicorn takes over, so that requests and cases finish side by side."""

    def __init__(self, app: ASGIApp, shutdown: Shutdown) -> None:
        super().__init__(uvicorn.Config(RequestLog(app), log_config=None, log_level="warning"))
        self._shutdown = shutdown

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._shutdown.begin(sig)
        wait_s = max(math.ceil(self._shutdown.remaining_s), _REQUESTS_AFTER_CTRL_C_S)
        self.config.timeout_graceful_shutdown = wait_s
        super().handle_exit(sig, frame)

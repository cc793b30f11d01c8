"""`/healthz`. It is open to anyone, so it names the part at fault and leaves the cause to the log."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from http import HTTPStatus

from fastapi.responses import JSONResponse
from sqlalchemy import select

from ulpwatch_server.service import Service

logger = logging.getLogger(__name__)

_ANSWER_WITHIN_S = 3


class _Probe:
    """Requests share the look that is under way, so a part that hangs costs one thread."""

    def __init__(self, part: str, look: Callable[[], None]) -> None:
        self.part = part
        self._look = look
        self._starting = threading.Lock()
        self._latest: Future[bool] | None = None

    def ask(self) -> Future[bool]:
        with self._starting:
            if self._latest is None or self._latest.done():
                self._latest = Future()
                # An executor's thread would hold up the exit.
                threading.Thread(target=self._answer, args=(self._latest,), daemon=True).start()
            return self._latest

    def _answer(self, answer: Future[bool]) -> None:
        try:
            self._look()
        except Exception as error:
            logger.warning("The %s is down: %s", self.part, error)
            answer.set_result(False)
        else:
            answer.set_result(True)


class Health:
    def __init__(self, service: Service) -> None:
        self._service = service
        looks = {"database": self._query, "storage": service.store.check, "broker": service.broker.check}
        self._probes = [_Probe(part, look) for part, look in looks.items()]

    def report(self) -> JSONResponse:
        answers = {probe.part: probe.ask() for probe in self._probes}
        wait(answers.values(), _ANSWER_WITHIN_S)
        down = {part for part, answer in answers.items() if not (answer.done() and answer.result())}
        parts = {part: "down" if part in down else "ok" for part in answers}
        # Without the broker, runs are still accepted and kept, so traffic must not be turned away.
        if down - {"broker"}:
            return JSONResponse({"status": "down", **parts}, HTTPStatus.SERVICE_UNAVAILABLE)
        return JSONResponse({"status": "degraded" if down else "ok", **parts})

    def _query(self) -> None:
        with self._service.database.reading() as session:
            session.execute(select(1))

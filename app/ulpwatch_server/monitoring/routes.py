"""The handlers of `/healthz` and `/metrics`."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from http import HTTPStatus
from typing import get_args

from fastapi import Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ulpwatch.errors import ErrorKind
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import STATUSES, Result, Run, Worker
from ulpwatch_server.monitoring.totals import BOUNDS_S, current_totals
from ulpwatch_server.service import Service
from ulpwatch_server.web.dependencies import SessionDep
from ulpwatch_server.workers.queues import all_workers

logger = logging.getLogger(__name__)

_ANSWER_WITHIN_S = 3
_DURATIONS = {
    "wait": "From a run's arrival until a worker took the case.",
    "case": "From when a worker took a case until its result.",
    "kernel": "The time in a case's kernel.",
}
_QUEUE_GAUGES = {
    "depth": "Cases that wait for a worker.",
    "age_seconds": "How long the oldest of them has waited.",
    "running": "Cases that a worker holds.",
    "workers": "Online workers that take its cases.",
}


class _Probe:
    """Checks one part of the service.

    Requests share a check under way, so a part that hangs costs one thread.
    """

    def __init__(self, part: str, check: Callable[[], None]) -> None:
        self.part = part
        self._check = check
        self._starting = threading.Lock()
        self._latest: Future[bool] | None = None

    def start(self) -> Future[bool]:
        with self._starting:
            if self._latest is None or self._latest.done():
                self._latest = Future()
                # An executor's thread would hold up the exit.
                threading.Thread(target=self._answer, args=(self._latest,), daemon=True).start()
            return self._latest

    def _answer(self, answer: Future[bool]) -> None:
        try:
            self._check()
        except Exception as error:
            logger.warning("The %s is down: %s", self.part, error)
            answer.set_result(False)
        else:
            answer.set_result(True)


class HealthCheck:
    """`/healthz` is open to anyone, so it names the part at fault and leaves the cause to the log."""

    def __init__(self, service: Service) -> None:
        self._service = service
        checks = {"database": self._query, "storage": service.store.check, "broker": service.broker.check}
        self._probes = [_Probe(part, check) for part, check in checks.items()]

    def report(self) -> JSONResponse:
        answers = {probe.part: probe.start() for probe in self._probes}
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


def metrics(session: SessionDep) -> Response:
    """For Prometheus. Every figure comes from SQL, so any API process can answer for all."""
    return Response(generate_latest(_SqlCollector(session)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _SqlCollector(Collector):
    def __init__(self, session: Session) -> None:
        self._session = session

    def collect(self) -> Iterator[Metric]:
        online = [worker for worker in all_workers(self._session) if worker.online]
        yield GaugeMetricFamily("ulpwatch_workers_online", "Workers that are online.", len(online))
        slots = sum(worker.slots for worker in online)
        yield GaugeMetricFamily("ulpwatch_slots_online", "Cases that they can run at once.", slots)
        yield from _queues(self._session, online)
        totals = current_totals(self._session)
        yield _verdicts(totals)
        yield from _durations(totals)


def _queues(session: Session, online: Sequence[Worker]) -> Iterator[Metric]:
    found: dict[tuple[str, str], float] = dict(
        Counter((queue, "workers") for worker in online for queue in set(worker.queues))
    )
    jobs = select(Result.queue, Result.status, func.count(), func.min(Run.created_at)).join(Result.run)
    unfinished = jobs.where(Result.due_at.is_not(None)).group_by(Result.queue, Result.status)
    for queue, status, count, oldest in session.execute(unfinished):
        if status == "queued":
            found[queue, "depth"] = count
            found[queue, "age_seconds"] = max((now() - oldest).total_seconds(), 0)
        elif status == "running":
            found[queue, "running"] = count
    for figure, meaning in _QUEUE_GAUGES.items():
        family = GaugeMetricFamily(f"ulpwatch_queue_{figure}", meaning, labels=["queue"])
        for queue in sorted({queue for queue, _ in found}):
            family.add_metric([queue], found.get((queue, figure), 0))
        yield family


def _verdicts(totals: Counter[str]) -> Metric:
    """Includes zeros, since Prometheus sees no increase in a series' first sample."""
    family = CounterMetricFamily("ulpwatch_results", "Final results.", labels=["status", "error_kind"])
    for status in STATUSES:
        if status not in ("queued", "running"):
            for kind in get_args(ErrorKind) if status == "error" else [""]:
                family.add_metric([status, kind], totals[f"results {status} {kind}"])
    return family


def _durations(totals: Counter[str]) -> Iterator[Metric]:
    for name, meaning in _DURATIONS.items():
        buckets = [(str(float(bound)), totals[f"{name} {bound}"]) for bound in BOUNDS_S]
        buckets.append(("+Inf", totals[f"{name} count"]))
        yield HistogramMetricFamily(f"ulpwatch_{name}_seconds", meaning, buckets, totals[f"{name} sum"])

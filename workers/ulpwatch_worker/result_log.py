"""A line in the log for each final result."""

import logging
from collections.abc import Sequence
from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import Session

from ulpwatch_server.db.tables import Result
from ulpwatch_server.logs import event_fields

logger = logging.getLogger(__name__)

LOGGED = (
    Result.id.label("result_id"),
    Result.run_id,
    Result.name,
    Result.status,
    Result.error_kind,
    Result.queue,
    Result.worker,
    Result.attempt,
    Result.kernel_seconds,
)


def log_when_committed(session: Session, ended: Sequence[Any]) -> None:
    """`ended` holds rows with the columns LOGGED."""

    def log(_: Session) -> None:
        for row in ended:
            fields = event_fields("result", **row._asdict())
            logger.info("Result %d: %s", row.result_id, row.status, extra=fields)

    if ended and logger.isEnabledFor(logging.INFO):
        event.listen(session, "after_commit", log, once=True)

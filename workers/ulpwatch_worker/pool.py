"""The Celery worker's process: `python -m ulpwatch_worker.pool NAME SLOTS BUILDS SANDBOX QUEUE...`."""

import sys
import warnings
from pathlib import Path

from ulpwatch.processes import loading_for_good

with loading_for_good():
    from celery.exceptions import SecurityWarning
    from celery.signals import setup_logging
    from pydantic import TypeAdapter

    from ulpwatch.sandbox.policy import Sandbox
    from ulpwatch_server.broker import QUEUE_PREFIX, TASK_NAME
    from ulpwatch_server.logs import start_logging
    from ulpwatch_server.service import Service
    from ulpwatch_server.settings import Settings
    from ulpwatch_worker.queue import STOPPING_FILE
    from ulpwatch_worker.tasks import Slot
    from ulpwatch_worker.verifier import VerifierProcess


def main(name: str, slots: int, builds: Path, sandbox: Sandbox, queues: list[str]) -> None:
    # Each forked process gets its own copy of these. This one never opens the database,
    # because an SQLite connection must not cross a fork.
    service = Service(Settings.load())
    slot = Slot(service, name, VerifierProcess(service, builds, sandbox))
    slot.is_stopping = builds.with_name(STOPPING_FILE).exists
    # Connecting to this signal stops Celery from configuring logging itself.
    setup_logging.connect(lambda **_: start_logging(service.settings), weak=False)

    def work(*_: object) -> None:
        """Ignores its arguments. Older releases sent ids of results, which the scheduler finds anyway."""
        slot.work(queues)

    celery = service.broker.celery
    celery.task(name=TASK_NAME)(work)
    # Celery's warning about root advises an option that `ulpwatch` lacks. The command gives its own warning.
    warnings.simplefilter("ignore", SecurityWarning)
    celery.Worker(
        hostname=name,
        concurrency=slots,
        # Processes, so that one that is stuck or killed takes no other case with it.
        pool_cls="prefork",
        queues=[QUEUE_PREFIX + queue for queue in queues],
        loglevel="WARNING",
        quiet=True,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    ).start()


if __name__ == "__main__":
    main(
        sys.argv[1],
        int(sys.argv[2]),
        Path(sys.argv[3]),
        TypeAdapter(Sandbox).validate_json(sys.argv[4]),
        sys.argv[5:],
    )

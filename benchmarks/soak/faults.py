"""Each fault strikes while a share of the cases is posted and run, and returns whether it found a victim."""

import contextlib
import socket
import time
from collections.abc import Callable
from random import Random

import numpy as np
import psutil
import redis

from benchmarks.soak.lab import LEASE_S, Command, Lab, filled, poll
from benchmarks.soak.load import PROJECT, Submitter, kernel_cases
from tests.server import npy
from ulpwatch_server.broker import QUEUE_PREFIX, Broker

CUT_PROJECT = "cut-short"
_VICTIM_WITHIN_S = 30
_POOL = "ulpwatch_worker.pool"


class Faults:
    def __init__(self, lab: Lab, submitter: Submitter, random: Random) -> None:
        self._lab, self._submitter, self._random = lab, submitter, random
        self.kinds: dict[str, Callable[[], bool]] = {
            "kill the API": self._kill_api,
            "kill a worker": self._kill_worker,
            "kill a pool child": lambda: self._kill_one(_pool_children),
            "kill a kernel child": lambda: self._kill_one(lambda it: it.descendants("kernels.child")),
            "kill a compiler": self._kill_compiler,
            "flush Redis": self._flush_redis,
            "restart Redis": self._restart_redis,
            "restart PostgreSQL": self._restart_postgres,
            "deliver a message twice": self._deliver_twice,
            "pause a worker past its lease": self._pause_worker,
            "fill the store": self._fill_store,
            "fill a scratch folder": self._fill_scratch,
            "cut an upload short": self._cut_upload,
        }

    def _wait(self, least_s: float, most_s: float) -> None:
        time.sleep(self._random.uniform(least_s, most_s))

    def _busy_worker(self, case: str = "") -> Command | None:
        """Waits for a worker that is running a case whose name starts with `case`."""

        def find() -> Command | None:
            running = f"SELECT worker FROM results WHERE status = 'running' AND name LIKE '{case}%'"
            names = [name for (name,) in self._lab.sql(running)]
            return next((it for name in names for it in self._lab.workers if it.descendants(name)), None)

        self._wait(0, 0.5)
        return poll(_VICTIM_WITHIN_S, find)

    def _kill_api(self) -> bool:
        self._wait(0, 0.15)
        self._lab.api.kill()
        self._lab.api.start()
        return True

    def _kill_worker(self) -> bool:
        if worker := self._busy_worker():
            worker.kill()
            worker.start()
        return bool(worker)

    def _kill_one(self, find: Callable[[Command], list[psutil.Process]]) -> bool:
        worker = self._busy_worker("slow")
        return bool(worker and poll(_VICTIM_WITHIN_S, lambda: self._kill_any(find(worker))))

    def _kill_compiler(self) -> bool:
        """A compiler lives for a moment, so this one may miss."""
        workers = self._lab.workers
        return poll(
            5, lambda: self._kill_any([each for it in workers for each in it.descendants("kernel.c")])
        )

    def _kill_any(self, processes: list[psutil.Process]) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self._random.choice(processes).kill()
            return True
        return False

    def _flush_redis(self) -> bool:
        for _ in range(20):
            self._wait(0, 0.04)
            self._lab.redis.flush()
        return True

    def _restart_redis(self) -> bool:
        self._wait(0, 0.15)
        self._lab.redis.kill()
        self._wait(0.5, 2)
        self._lab.redis.start()
        return True

    def _restart_postgres(self) -> bool:
        self._wait(0, 1)
        self._lab.postgres.stop(self._random.choice(["fast", "immediate"]))
        self._submitter.expect_refusal(503, "/runs", json={"project": PROJECT, "cases": kernel_cases(0, 10)})
        self._wait(0.5, LEASE_S + 1)
        self._lab.postgres.start()
        return True

    def _deliver_twice(self) -> bool:
        """A message is taken as soon as it is sent, so this one is copied from a queue that nobody serves."""
        Broker(self._lab.redis.url()).top_up({"spare": 1})
        self._wait(0, 0.5)
        with redis.Redis.from_url(self._lab.redis.url()) as client:
            message = client.lpop(QUEUE_PREFIX + "spare")
            return bool(client.lpush(QUEUE_PREFIX + "c", message, message))

    def _pause_worker(self) -> bool:
        if not (worker := self._busy_worker("slow")):
            return False
        paused = [worker.process, *worker.descendants()]
        try:
            _each(psutil.Process.suspend, paused)
            self._wait(LEASE_S + 1.5, LEASE_S + 2.5)
        finally:
            _each(psutil.Process.resume, paused[::-1])
        return True

    def _fill_store(self) -> bool:
        self._wait(0, 0.1)
        with filled(self._lab.store):
            content = npy(np.full(2**18, self._random.random()))
            self._submitter.expect_refusal(507, "/tensors", params={"project": PROJECT}, content=content)
            self._wait(2, 3)
        return True

    def _fill_scratch(self) -> bool:
        if worker := self._busy_worker():
            with filled(self._lab.scratch[self._lab.workers.index(worker)]):
                self._wait(1, 2)
        return bool(worker)

    def _cut_upload(self) -> bool:
        """Sends part of an upload. It is raw bytes with no shape, so any part would be a valid tensor."""
        head = (
            f"POST /api/v1/tensors?project={CUT_PROJECT}&dtype=uint8&format=raw HTTP/1.1\r\n"
            f"Host: 127.0.0.1:{self._lab.port}\r\nAuthorization: Bearer {self._lab.token}\r\n"
            f"Content-Length: {2**20}\r\n\r\n"
        )
        with socket.create_connection(("127.0.0.1", self._lab.port)) as connection:
            connection.sendall(head.encode() + self._random.randbytes(self._random.randrange(1, 2**20)))
            self._wait(0, 0.2)
        return True


def _pool_children(worker: Command) -> list[psutil.Process]:
    """The pool's processes, without Celery's main process, which comes first."""
    return worker.descendants(_POOL)[1:]


def _each(action: Callable[[psutil.Process], None], processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)

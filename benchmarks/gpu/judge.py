"""Runs the rows in a child process, since after one bad access CUDA fails every call of that process."""

import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from benchmarks.gpu.row import LackingError, Machine, Report, Row

ROW_TIMEOUT_S = 120


class Outcome(NamedTuple):
    # A report's status, or `compiled`, `not run` or `error`.
    verdict: str
    # The largest share of its allowance that an element uses.
    used: float | None = None
    # Why it failed, or did not run.
    detail: str = ""

    def is_expected(self, row: Row) -> bool:
        return self.verdict in ("compiled", "not run", "failed" if row.is_fault else "passed")


def outcomes(machine: Machine, rows: Sequence[Row], deadline: float = math.inf) -> Iterator[Outcome]:
    """One for each row, whatever the others do. The child is replaced after an error."""
    left = list(rows)
    while left and time.monotonic() < deadline:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            pid = child.submit(os.getpid).result()
            while left:
                limit = max(0, min(ROW_TIMEOUT_S, deadline - time.monotonic()))
                try:
                    outcome = child.submit(_judge, machine, left.pop(0)).result(limit)
                except BrokenProcessPool:
                    outcome = Outcome("error", detail="its process died")
                except TimeoutError:
                    os.kill(pid, signal.SIGKILL)
                    outcome = Outcome("error", detail=f"it was still running after {limit:.0f} s")
                yield outcome
                if outcome.verdict == "error":
                    break
    yield from (Outcome("error", detail="there was no time left for it") for _ in left)


def _judge(machine: Machine, row: Row) -> Outcome:
    if machine.is_gpu and machine.architecture not in row.architectures:
        return Outcome("not run", detail=f"not on sm_{machine.architecture}")
    try:
        return _outcome(row.run(machine, row))
    except LackingError as error:
        return Outcome("not run", detail=str(error))
    except Exception:
        return Outcome("error", detail=traceback.format_exc(limit=-3))


def _outcome(report: Report | None) -> Outcome:
    if report is None:
        return Outcome("compiled")
    findings = " ".join(finding["message"] for finding in report["findings"])
    return Outcome(report["status"], max(_shares(report), default=None), findings)


def _shares(report: Report) -> Iterator[float]:
    for check in report["checks"]:
        for test in check["details"]["tests"] if check["rule"] == "auto" else ():
            if test["test"] == "element" and test["value"] is not None:
                yield float(test["value"])
    for part in report["parts"].values():
        yield from _shares(part)

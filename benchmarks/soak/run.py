"""Runs the soak test: posts the cases in equal shares, and injects one fault during each share."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random
from typing import NamedTuple

from benchmarks.soak import audit
from benchmarks.soak.faults import Faults
from benchmarks.soak.lab import Lab, poll
from benchmarks.soak.load import Submitter

_STUCK_AFTER_S = 90


class SoakResult(NamedTuple):
    struck: Counter[str]
    figures: dict[str, int]
    violations: list[str]


def soak(lab: Lab, cases: int, faults: int, seed: int) -> SoakResult:
    """The seed fixes the cases and the order of the faults. Where each lands depends on the machine."""
    started, struck = time.monotonic(), Counter[str]()
    submitter = Submitter(lab)
    kinds = Faults(lab, submitter, Random(seed)).kinds
    audit.install_witness(lab)
    with closing(submitter.http), ThreadPoolExecutor(1) as thread:
        for number, kind in enumerate(_schedule(list(kinds), faults, Random(seed))):
            posting = thread.submit(submitter.post_share, seed * faults + number, (cases + number) // faults)
            struck[kind] += kinds[kind]()
            posting.result()
            # Faults overlap one share's recovery, but do not all fall before the work has begun.
            _drain(lab, down_to=cases // faults)
    _drain(lab, down_to=0)
    violations = submitter.violations + audit.violations(lab, submitter.accepted)
    figures = {**_figures(lab, submitter), "seconds": round(time.monotonic() - started)}
    return SoakResult(+struck, figures, violations)


def _schedule(kinds: list[str], count: int, random: Random) -> list[str]:
    """Every kind comes once before any comes again."""
    rounds = [random.sample(kinds, len(kinds)) for _ in range(count // len(kinds) + 1)]
    return [kind for each in rounds for kind in each][:count]


def _drain(lab: Lab, down_to: int) -> None:
    """Gives up once no case has finished for a long time."""
    unfinished = f"status IN {audit.UNFINISHED}"
    while (left := _count(lab, unfinished)) > down_to:
        time.sleep(0.1)
        if not poll(_STUCK_AFTER_S, lambda: _count(lab, unfinished) < left):
            return


def _count(lab: Lab, condition: str) -> int:
    return int(lab.sql(f"SELECT count(*) FROM results WHERE {condition}")[0][0])


def _figures(lab: Lab, submitter: Submitter) -> dict[str, int]:
    conditions = {
        "passed": "status = 'passed'",
        "failed": "status = 'failed'",
        **{f"{kind} errors": f"error_kind = '{kind}'" for kind in ("crash", "compile", "infrastructure")},
        "cases claimed more than once": "attempt > 1",
        "cases that lost an attempt": "attempts_left < 3",
    }
    return {
        "runs accepted": len(submitter.accepted),
        "cases accepted": sum(submitter.accepted.values()),
        **{name: _count(lab, condition) for name, condition in conditions.items()},
        **{f"POSTs that got {answer}": count for answer, count in sorted(submitter.refusals.items())},
        "kept tensors opened": lab.sql("SELECT count(*) FROM tensors")[0][0],
    }

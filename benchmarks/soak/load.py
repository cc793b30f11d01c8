"""Cases whose right verdict is known, and a client that posts them until they are accepted."""

import time
from collections import Counter
from typing import Any

import httpx
import numpy as np

from benchmarks.soak.lab import Lab
from tests.kernels import add_case
from tests.server import npy
from ulpwatch.jsonable import Json

PROJECT = "soak"
# By how a case's name starts: its status, and its kind of error.
VERDICTS = {
    "right": ("passed", None),
    "slow": ("passed", None),
    "wrong": ("failed", None),
    "crash": ("error", "crash"),
    "broken": ("error", "compile"),
    "equal": ("passed", None),
    "unequal": ("failed", None),
}
LEAST_SHARE = 12
_SLOW_CASES = 4
_RETRY_FOR_S = 120
_TRY_AGAIN = (429, 503, 507)


def kernel_cases(seed: int, count: int) -> list[Json]:
    """The slow ones keep slots busy at no cost in CPU, so that a fault finds something to break."""

    def swept(name: str, points: int, **changes: Any) -> Json:
        return add_case(name, dims={"M": list(range(1, points + 1)), "N": 7}, seed=seed, **changes)

    rest = count - _SLOW_CASES - 2
    return [
        swept("right", rest - rest // 4),
        swept("slow", _SLOW_CASES, before="usleep(400000);"),
        swept("wrong", rest // 4, after="out[0] += 100;"),
        swept("crash", 1, after="raise(SIGSEGV);"),
        swept("broken", 1, after="no C at all"),
    ]


class Submitter:
    def __init__(self, lab: Lab) -> None:
        headers = {"Authorization": f"Bearer {lab.token}"}
        self.http = httpx.Client(base_url=f"{lab.url}/api/v1", headers=headers, timeout=30, trust_env=False)
        # By run, how many cases it was accepted with.
        self.accepted: dict[int, int] = {}
        self.refusals: Counter[str] = Counter()
        self.violations: list[str] = []

    def post_share(self, seed: int, count: int) -> None:
        """Two runs of `count` cases in all: one of kernels, and one of uploaded tensors."""
        self._post_run(f"kernels {seed}", kernel_cases(seed, count - 2), count - 2)
        values = np.random.default_rng(seed).random((32, 32), np.float32)
        first, second = self._upload(values), self._upload(values + 1)
        pairs = {"equal": first, "unequal": second}
        cases = [{"name": name, "actual": actual, "expected": first} for name, actual in pairs.items()]
        self._post_run(f"uploads {seed}", cases, 2)

    def expect_refusal(self, status: int, path: str, **options: Any) -> None:
        """Posts a request that the service cannot store now, and notes a violation for any other status."""
        answer = self._try(path, **options)
        if answer is not None and answer.status_code != status:
            self.violations.append(f"POST {path} answered {answer.status_code}, not {status}")

    def _upload(self, values: np.ndarray) -> Json:
        return {
            "tensor": self._post_until_accepted("/tensors", params={"project": PROJECT}, content=npy(values))[
                "id"
            ]
        }

    def _post_run(self, key: str, cases: list[Json], count: int) -> None:
        """Posts the run twice, as a client does whose first answer was lost."""
        request = {"json": {"project": PROJECT, "cases": cases}, "headers": {"Idempotency-Key": key}}
        first, second = (self._post_until_accepted("/runs", **request)["id"] for _ in range(2))
        self.accepted[first] = count
        if first != second:
            self.violations.append(f"a repeated POST made the runs {first} and {second}")

    def _post_until_accepted(self, path: str, **options: Any) -> Json:
        deadline = time.monotonic() + _RETRY_FOR_S
        while (answer := self._try(path, **options)) is None or not answer.is_success:
            assert time.monotonic() < deadline, f"POST {path} was never accepted: {answer and answer.text}"
            assert answer is None or answer.status_code >= 429, answer.text
            time.sleep(0.25)
        return answer.json()

    def _try(self, path: str, **options: Any) -> httpx.Response | None:
        try:
            answer = self.http.post(path, **options)
        except httpx.TransportError as error:
            self.refusals["no answer"] += 1
            if isinstance(error, httpx.TimeoutException):
                self.violations.append(f"POST {path} hung")
            return None
        if not answer.is_success:
            self.refusals[str(answer.status_code)] += 1
            if answer.status_code not in _TRY_AGAIN or "Retry-After" not in answer.headers:
                self.violations.append(f"POST {path} answered {answer.status_code}: {answer.text}")
        return answer

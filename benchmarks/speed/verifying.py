"""`ulpwatch.verify` of a matmul under `auto`, beside the float64 product that is its reference."""

import tracemalloc
from collections.abc import Iterator

import numpy as np

import ulpwatch
from benchmarks.speed.timing import Amount, Ratio, Row, Work, median_times
from ulpwatch.tensors.dtypes import DTYPES, Array, widen
from ulpwatch.tensors.rounding import round_to

SIDE = 2048


def rows() -> Iterator[Row]:
    for dtype, target in (("float32", 3), ("bfloat16", None)):
        a, b = _operands(SIDE, dtype)
        seconds, peer = median_times(_verifying(a, b), _multiplying(a, b))
        yield Ratio(f"`verify` of a 2048^3 matmul, {dtype}", seconds, "one float64 product", peer, target)
    works = [_verifying(*_operands(count, "float32")) for count in (SIDE, 10 * SIDE)]
    once, tenfold = median_times(*works, rounds=3)
    yield Ratio("ten times the rows", tenfold, "2048^3", once, 12)
    least, most_bytes = map(_peak_bytes, works)
    yield Amount("memory of `verify` at 2048^3", least / 2**20, "MiB")
    yield Amount("memory at ten times the rows", most_bytes / least, "times", 12)


def _operands(count: int, dtype: str) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    a, b = (round_to(random.standard_normal((size, SIDE)), DTYPES[dtype]) for size in (count, SIDE))
    return a, b


def _multiplying(a: Array, b: Array) -> Work:
    a, b = widen(a), widen(b)
    return lambda: a @ b


def _verifying(a: Array, b: Array) -> Work:
    """Returns a call of `verify` on the product that BLAS computes in float32."""
    actual = round_to(a.astype(np.float32) @ b.astype(np.float32), a.dtype)

    def work() -> None:
        assert ulpwatch.verify("matmul", {"a": a, "b": b}, actual).to_dict()["passed"]

    return work


def _peak_bytes(work: Work) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak

"""`ulpwatch.compare`, with its whole report, beside checkers that give a verdict only."""

import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER

import ulpwatch
from benchmarks.speed.pairs import noisy_pair
from benchmarks.speed.timing import Amount, Ratio, Row, Work, median_times
from ulpwatch.api import Checks
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.parallel import THREADS

SHAPE = (8192, 8192)
# PyTorch's defaults for float32, and ours.
TOLERANCES = {"rtol": 1.3e-6, "atol": 1e-5}


def rows() -> Iterator[Row]:
    actual, expected = noisy_pair(SHAPE)
    yield from _beside_peers(actual, expected)
    for name, work, target in _variations(actual, expected):
        seconds, plain = median_times(work, _comparing(actual, expected))
        yield Ratio(name, seconds, "float32", plain, target)
    small = [tensor[0, :1000] for tensor in (actual, expected)]
    seconds, peer = median_times(_comparing(*small), _pytorch(*small), rounds=21, calls=100)
    yield Ratio("1,000 elements", seconds, "`assert_close`", peer, 8)
    yield from _at_ten_times(actual, expected)


def _comparing(actual: Array, expected: Array, checks: Checks | None = None, passes: bool = True) -> Work:
    def work() -> None:
        report = ulpwatch.compare(actual, expected, checks).to_dict()
        assert report["passed"] == passes
        assert bool(report["findings"]) != passes

    return work


def _pytorch(actual: Array, expected: Array) -> Work:
    tensors = torch.from_numpy(actual), torch.from_numpy(expected)
    return lambda: torch.testing.assert_close(*tensors)


def _polygraphy(actual: Array, expected: Array) -> None:
    G_LOGGER.module_severity = G_LOGGER.ERROR
    outputs = (IterationResult({"out": tensor}, runner_name="runner") for tensor in (actual, expected))
    assert all(CompareFunc.simple(**TOLERANCES)(*outputs).values())


def _read_once(*tensors: Array) -> None:
    """Reads each element once, by taking an integer maximum on as many threads as the scan has."""
    parts = [part for tensor in tensors for part in np.array_split(tensor.view(np.int32), THREADS)]
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(np.max, parts))


def _beside_peers(actual: Array, expected: Array) -> Iterator[Row]:
    peers = [
        ("`torch.testing.assert_close`", _pytorch(actual, expected), 1 / 20, 7),
        ("reading both once", lambda: _read_once(actual, expected), 4, 15),
        (
            "NumPy's `assert_allclose`",
            lambda: np.testing.assert_allclose(actual, expected, **TOLERANCES),
            None,
            3,
        ),
        ("Polygraphy's `simple`", lambda: _polygraphy(actual, expected), None, 3),
    ]
    for name, peer, target, rounds in peers:
        seconds, peer_seconds = median_times(_comparing(actual, expected), peer, rounds=rounds)
        yield Ratio("2^26 float32 pairs", seconds, name, peer_seconds, target)


def _variations(actual: Array, expected: Array) -> Iterator[tuple[str, Work, float]]:
    for dtype in ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"):
        # One step apart, which among subnormals the default check would not allow.
        checks = [{"rule": "allclose", "rtol": 0.25, "atol": 2**-9}] if "float8" in dtype else None
        yield dtype, _comparing(*noisy_pair(SHAPE, dtype), checks), 1.5
    yield "against float64", _comparing(*noisy_pair(SHAPE, reference="float64")), 2
    yield "`almost_equal`", _comparing(actual, expected, [{"rule": "almost_equal"}]), 1.5
    for name, wrong in (
        ("unrelated", lambda: noisy_pair(SHAPE, seed=1)[0] + np.float32(20)),
        ("scaled", lambda: actual * np.float32(1.5) + np.sign(actual) * np.float32(1e-4)),
        ("NaN", lambda: np.full_like(actual, np.nan)),
    ):
        yield f"every element wrong: {name}", _comparing(wrong(), expected, passes=False), 3
    yield "a transposed view", _comparing(np.asfortranarray(actual), expected), 3
    yield "two transposed views", _comparing(actual.T, expected.T), 3


def _peak_mebibytes(work: Work) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def _at_ten_times(actual: Array, expected: Array) -> Iterator[Row]:
    pairs = {"2^26": (actual, expected), "10 x 2^26": (np.tile(actual, (10, 1)), np.tile(expected, (10, 1)))}
    once, tenfold = median_times(*(_comparing(*pair) for pair in pairs.values()), rounds=5)
    yield Ratio("10 x 2^26 float32 pairs", tenfold, "2^26", once, 12)
    for size, (found, wanted) in pairs.items():
        works = [
            _comparing(found, wanted),
            _comparing(found.T, wanted.T),
            _comparing(found[::-1], wanted, passes=False),
            _comparing(found, wanted, [{"rule": "ggml_nmse"}]),
        ]
        yield Amount(
            f"memory beyond {size} pairs, the most of four ways", max(map(_peak_mebibytes, works)), "MiB", 64
        )

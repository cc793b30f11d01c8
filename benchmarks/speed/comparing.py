"""`ulpwatch.compare`, with its whole report, beside checkers that give a verdict only."""

import sys
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER

import ulpwatch
from benchmarks.speed.pairs import noisy_pair
from benchmarks.speed.timing import Amount, Ratio, Row, Work, median_times
from ulpwatch.api import Checks
from ulpwatch.tensors.convert import as_torch
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.parallel import THREADS

SHAPE = (8192, 8192)
# PyTorch's defaults for float32, and ours.
TOLERANCES = {"rtol": 1.3e-6, "atol": 1e-5}
_PYTORCH = "`torch.testing.assert_close`"


def rows() -> Iterator[Row]:
    actual, expected = noisy_pair(SHAPE)
    yield from _small_assertions()
    yield from _beside_reading_and_pytorch(actual, expected)
    yield from _beside_reading_and_pytorch(*noisy_pair(SHAPE, "bfloat16"))
    yield from _beside_other_peers(actual, expected)
    for name, work, target in _variations(actual, expected):
        seconds, plain = median_times(work, _comparing(actual, expected))
        yield Ratio(name, seconds, "float32", plain, target)
    small = [tensor[0, :1000] for tensor in (actual, expected)]
    seconds, peer = median_times(_comparing(*small), _pytorch(*small), rounds=21, calls=100)
    yield Ratio("the whole report on 1,000 elements", seconds, _PYTORCH, peer, 8)
    yield from _at_ten_times(actual, expected)


def _comparing(actual: Array, expected: Array, checks: Checks | None = None, passes: bool = True) -> Work:
    def work() -> None:
        report = ulpwatch.compare(actual, expected, checks).to_dict()
        assert report["passed"] == passes
        assert bool(report["findings"]) != passes

    return work


def _pytorch(actual: Array, expected: Array) -> Work:
    return partial(torch.testing.assert_close, as_torch(actual), as_torch(expected))


def _without_llvm(work: Work) -> Work:
    """As in the light client, where llvmlite cannot be imported."""
    return patch.dict(sys.modules, llvmlite=None)(work)  # type: ignore[no-any-return]


def _polygraphy(actual: Array, expected: Array) -> None:
    G_LOGGER.module_severity = G_LOGGER.ERROR
    outputs = (IterationResult({"out": tensor}, runner_name="runner") for tensor in (actual, expected))
    assert all(CompareFunc.simple(**TOLERANCES)(*outputs).values())


def _read_once(*tensors: Array) -> None:
    """Reads each element once, by taking an integer maximum on as many threads as the scan has."""
    parts = [part for tensor in tensors for part in np.array_split(tensor.view(np.int32), THREADS)]
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(np.max, parts))


def _small_assertions() -> Iterator[Row]:
    pairs = {dtype: noisy_pair((1, 1000), dtype) for dtype in ("float32", "bfloat16", "float16")}
    wide = noisy_pair((1, 1000), reference="float64")[1]
    pairs |= {"float64": (wide * (1 + 1e-15), wide), "int64": (np.arange(1000), np.arange(1000))}
    for dtype, arrays in pairs.items():
        ours = (partial(ulpwatch.assert_close, *x) for x in (arrays, tuple(map(as_torch, arrays))))
        *times, peer = median_times(*ours, _pytorch(*arrays), rounds=21, calls=100)
        for library, seconds in zip(("NumPy", "PyTorch"), times, strict=True):
            yield Ratio(f"`assert_close` on 1,000 {dtype}, {library}", seconds, _PYTORCH, peer, 1.5)


def _beside_reading_and_pytorch(actual: Array, expected: Array) -> Iterator[Row]:
    name, work = f"2^26 {actual.dtype.name} pairs", _comparing(actual, expected)
    seconds, reading = median_times(work, partial(_read_once, actual, expected), rounds=15)
    yield Ratio(name, seconds, "reading both once", reading, 2)
    seconds, light, peer = median_times(work, _without_llvm(work), _pytorch(actual, expected), rounds=5)
    yield Ratio(name, seconds, _PYTORCH, peer, 1 / 20)
    yield Ratio(f"{name}, without LLVM", light, _PYTORCH, peer, 1)


def _beside_other_peers(actual: Array, expected: Array) -> Iterator[Row]:
    for name, peer in (
        ("NumPy's `assert_allclose`", lambda: np.testing.assert_allclose(actual, expected, **TOLERANCES)),
        ("Polygraphy's `simple`", lambda: _polygraphy(actual, expected)),
    ):
        seconds, peer_seconds = median_times(_comparing(actual, expected), peer, rounds=3)
        yield Ratio("2^26 float32 pairs", seconds, name, peer_seconds)


def _variations(actual: Array, expected: Array) -> Iterator[tuple[str, Work, float | None]]:
    for dtype in ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"):
        # One step apart, which among subnormals the default check would not allow.
        checks = [{"rule": "allclose", "rtol": 0.25, "atol": 2**-9}] if "float8" in dtype else None
        yield dtype, _comparing(*noisy_pair(SHAPE, dtype), checks), 1.5
    # Most narrow pairs above are equal, which the scan exploits. Here half are a step apart.
    narrow = noisy_pair(SHAPE, "bfloat16")[1]
    yield (
        "bfloat16, half of it unequal",
        _comparing((narrow.view(np.uint16) & 0xFFFE).view(narrow.dtype), narrow),
        1.5,
    )
    yield "values near 0.01, whose `atol` takes a pass", _comparing(actual / 128, expected / 128), None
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

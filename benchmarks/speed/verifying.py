"""`ulpwatch.verify` under `auto`: its time beside the reference, its memory, and what sampling saves."""

import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import ulpwatch
from benchmarks.speed.timing import Amount, Ratio, Row, median_times
from ulpwatch.ops import parse_op
from ulpwatch.tensors.dtypes import DTYPES, Array, Shape, widen
from ulpwatch.tensors.rounding import round_to

SIDE = 2048
EXTRA_MIB = 256


class Problem(NamedTuple):
    """An op or a function, with the shapes of its normal inputs."""

    name: str
    op: str | Callable[..., Array]
    shapes: Mapping[str, Shape]
    dtype: str = "float32"
    params: Mapping[str, Any] = {}
    precision: Mapping[str, Any] = {}


def mlp(x: Array, up: Array, down: Array) -> Array:
    out: Array = np.tanh(x @ up / 32) @ down
    return out


def norm(x: Array) -> Array:
    out: Array = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return out


_SQUARES = dict.fromkeys("ab", (SIDE, SIDE))
_ROWS = {"x": (8192, 4096)}
MATMUL = Problem("a 2048^3 matmul", "matmul", _SQUARES)
ON_H100 = Problem(
    "a 2048^3 matmul, bfloat16 on `h100`", "matmul", _SQUARES, "bfloat16", {}, {"hardware": "h100"}
)
TALL = Problem("ten times the rows", "matmul", {"a": (10 * SIDE, SIDE), "b": (SIDE, SIDE)})
ATTENTION = Problem("attention, 8 x 2,048 x 64", "attention", dict.fromkeys("qkv", (8, 2048, 64)), "float16")
CONVOLUTION = Problem(
    "conv2d, 16 x 56 x 56 x 64",
    "conv2d",
    {"x": (16, 56, 56, 64), "weight": (64, 3, 3, 64)},
    params={"pad": [1, 1, 1, 1]},
)
MLP = Problem("an MLP on 1,024 rows", mlp, {"x": (1024, 1024), "up": (1024, 2048), "down": (2048, 1024)})
LARGE = [
    Problem("gemm with a bias, 2048^3", "gemm", {**_SQUARES, "bias": (SIDE,)}, "float16"),
    Problem("softmax, 2^25 elements", "softmax", _ROWS, "bfloat16"),
    Problem("layer_norm, 2^25 elements", "layer_norm", {**_ROWS, "weight": (4096,)}, "bfloat16"),
    Problem("silu, 2^25 elements", "silu", _ROWS),
    Problem("sum, 2^25 terms", "sum", _ROWS),
    Problem("a norm as a function, 2^23 elements", norm, {"x": (2048, 4096)}),
]


class Check:
    """A problem's tensors, with the rounded reference as the output."""

    def __init__(self, problem: Problem) -> None:
        random, dtype, self.problem = np.random.default_rng(0), DTYPES[problem.dtype], problem
        self.inputs = {name: round_to(random.standard_normal(x), dtype) for name, x in problem.shapes.items()}
        self._wide = {name: widen(x) for name, x in self.inputs.items()}
        self.actual = round_to(self.evaluate(), dtype)

    def evaluate(self) -> Array:
        op = self.problem.op
        return op(**self._wide) if callable(op) else parse_op(op, self.problem.params).reference(self._wide)

    def verify(self, count: int = -1) -> None:
        _, op, _, _, params, precision = self.problem
        assert ulpwatch.verify(op, self.inputs, self.actual, params, precision, elements_to_validate=count)

    def memory(self) -> Amount:
        tracemalloc.start()
        self.verify()
        extra = tracemalloc.get_traced_memory()[1] - 8 * self.actual.size
        tracemalloc.stop()
        return Amount(f"memory beyond the reference: {self.problem.name}", extra / 2**20, "MiB", EXTRA_MIB)


def rows() -> Iterator[Row]:
    for problem, target in ((MATMUL, 2.5), (ON_H100, 2.5), (MLP, 6)):
        check = Check(problem)
        seconds, peer = median_times(check.verify, check.evaluate, rounds=5)
        yield Ratio(f"`verify` of {problem.name}", seconds, "one float64 evaluation", peer, target)
    once, tenfold = median_times(Check(MATMUL).verify, Check(TALL).verify, rounds=3)
    yield Ratio(TALL.name, tenfold, "2048^3", once, 12)
    for problem in (MATMUL, ATTENTION, CONVOLUTION, MLP):
        check = Check(problem)
        samples = (partial(check.verify, check.actual.size // share) for share in (100, 1000))
        full, percent, permille = median_times(check.verify, *samples, rounds=3, warm=False)
        yield Ratio(f"sampling 1% of {problem.name}", percent, "the full check", full, 0.1)
        yield Ratio(f"sampling 0.1% of {problem.name}", permille, "the full check", full)
    for problem in (MATMUL, ON_H100, TALL, ATTENTION, CONVOLUTION, *LARGE, MLP):
        yield Check(problem).memory()

"""The inputs of the corpus: their shapes, scales and distributions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Random = np.random.Generator

DTYPES: dict[str, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
LENGTHS = (16, 47, 64, 100, 256, 515, 1024, 2051, 4096, 8192)
TILE = 16

DISTRIBUTIONS: dict[str, Callable[[Random, Shape], Array]] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "positive": lambda rng, shape: rng.uniform(0, 1, shape),
    "offset": lambda rng, shape: rng.normal(1, 0.05, shape),
    "far_offset": lambda rng, shape: rng.normal(1, 0.005, shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.1, 1)),
    "lognormal": lambda rng, shape: rng.lognormal(-1, 1.5, shape),
    "student_t": lambda rng, shape: rng.standard_t(3, shape),
    "zero_rows": lambda rng, shape: rng.normal(size=shape) * (np.arange(shape[0])[:, None] % 11 != 5),
    "negative": lambda rng, shape: rng.uniform(-1, 0, shape),
}


@dataclass(frozen=True)
class Data:
    """A distribution and its scale. `second_scale`, if given, is that of the second operand."""

    distribution: str
    scale: float = 1
    second_scale: float | None = None

    def __str__(self) -> str:
        return self.distribution if self.scale == 1 else f"{self.distribution}*{self.scale:g}"

    def draw(self, rng: Random, shape: Shape, *, second: bool = False) -> Array:
        scale = self.second_scale if second and self.second_scale else self.scale
        return DISTRIBUTIONS[self.distribution](rng, shape) * scale


@dataclass(frozen=True)
class Problem:
    op: str
    dtype: str
    data: Data
    length: int
    inputs: dict[str, Array]
    params: dict[str, Any]
    shape: Shape


Layout = tuple[dict[str, Array], dict[str, Any], Shape]
Draw = Callable[[Random, Data, int, dict[str, Any]], Layout]


def ragged(rng: Random, fewest_tiles: int, most_tiles: int) -> int:
    """A size that ends in a partial tile."""
    return int(TILE * rng.integers(fewest_tiles, most_tiles + 1) + rng.integers(1, TILE))


def _rows(rng: Random, length: int) -> int:
    return ragged(rng, 2, 4) if length <= 1024 else int(rng.integers(5, 13))


def _matmul(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    m, n = _rows(rng, length), ragged(rng, 2, 4)
    return {"a": data.draw(rng, (m, length)), "b": data.draw(rng, (length, n), second=True)}, params, (m, n)


def _sum(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    rows = 4 * _rows(rng, length) + 1
    return {"x": data.draw(rng, (rows, length))}, params, (rows,)


def _unary(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    shape = _rows(rng, length), length
    return {"x": data.draw(rng, shape)}, params, shape


def _binary(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    shape = _rows(rng, length), length
    return {"a": data.draw(rng, shape), "b": data.draw(rng, shape, second=True)}, params, shape


def _rms_norm(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    inputs, params, shape = _unary(rng, data, length, {"eps": 1e-6} | params)
    return inputs | {"weight": rng.normal(1, 0.2, length)}, params, shape


def _layer_norm(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    inputs, params, shape = _rms_norm(rng, data, length, {"eps": 1e-5} | params)
    return inputs | {"bias": rng.normal(0, 0.2, length)}, params, shape


def _gelu(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    return _unary(rng, data, length, {"approximate": str(rng.choice(["none", "tanh"]))} | params)


def _attention(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    params = {"causal": length <= 256 and bool(rng.integers(2))} | params
    heads, dim = (int(rng.integers(2, 4)), int(rng.choice([32, 64]))) if length <= 1024 else (2, 16)
    shape = heads, length if params["causal"] else _rows(rng, length), dim
    k, v = (data.draw(rng, (heads, length, dim)) for _ in range(2))
    return {"q": data.draw(rng, shape), "k": k, "v": v}, params, shape


def _pad(rng: Random, data: Data, length: int, params: dict[str, Any]) -> Layout:
    left, right = (int(pad) for pad in rng.choice(np.arange(1, TILE), 2, replace=False))
    inputs, params, (rows, _) = _unary(rng, data, length, {"left": left, "right": right})
    return inputs, params, (rows, left + length + right)


_DRAW: dict[str, Draw] = {
    "matmul": _matmul,
    "sum": _sum,
    "softmax": _unary,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "gelu": _gelu,
    "exp": _unary,
    "add": _binary,
    "mul": _binary,
    "attention": _attention,
    "pad_reflect_1d": _pad,
}


def draw_problem(
    rng: Random, op: str, dtype: str, data: Data, length: int, params: dict[str, Any]
) -> Problem:
    """`length` is that of the op's sum, or else of a row."""
    wide, params, shape = _DRAW[op](rng, data, length, params)
    inputs = {name: values.astype(DTYPES[dtype]) for name, values in wide.items()}
    return Problem(op, dtype, data, length, inputs, params, shape)

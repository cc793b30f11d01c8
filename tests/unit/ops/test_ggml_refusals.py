"""Inputs that ggml's ops cannot take."""

import numpy as np
import pytest

import ulpwatch
from tests.unit.diagnose.samples import normal

X = normal(3, 4)

HEADS = {"x": normal(3, 2, 4), "positions": np.arange(3)}


@pytest.mark.parametrize(
    ("op", "inputs", "params", "message"),
    [
        ("get_rows", {"x": X, "indices": [0, 1, 3]}, {}, "inputs.indices: the index 3 is out of range"),
        ("get_rows", {"x": X, "indices": [0, 1, -1]}, {}, "the index -1 is out of range"),
        ("get_rows", {"x": X, "indices": [0.0, 1, 2]}, {}, "indices must be integers"),
        ("get_rows", {"x": X, "indices": [[0]]}, {}, "get_rows needs"),
        ("set_rows", {"x": X, "rows": X, "indices": [2, 0, 2]}, {}, "row 2 is set twice"),
        ("set_rows", {"x": X, "rows": X[:1], "indices": [3]}, {}, "the index 3 is out of range"),
        ("set_rows", {"x": X, "rows": X, "indices": [0]}, {}, "set_rows needs"),
        ("mul_mat", {"a": X, "b": X.T}, {}, "mul_mat needs"),
        ("mul_mat", {"a": normal(2, 3, 4), "b": normal(3, 3, 4)}, {}, "dividing"),
        ("mul_mat_id", {"a": X[None], "b": X[None], "ids": [[0, 0]]}, {}, "mul_mat_id needs"),
        ("rope", {**HEADS, "positions": [0, 1]}, {}, "rope needs"),
        ("rope", HEADS, {"n_dims": 3}, "must be even"),
        ("rope", HEADS, {"n_dims": 6}, "must be even"),
        ("rope", HEADS, {"mode": 4}, "params.mode"),
        ("rope", HEADS, {"mode": 8}, "mode mrope needs sections"),
        ("rope", HEADS, {"sections": [1, 1]}, "mode normal has no sections"),
        ("rope", HEADS, {"mode": 8, "sections": [1, 1]}, r"needs positions \[2, 3\] or .* or \[12\]"),
        ("rope", HEADS, {"mode": 8, "sections": [3, 3]}, "add up to more"),
        ("rope", HEADS, {"mode": "vision", "sections": [1, 0, 1]}, "only the last sections"),
        ("rope", HEADS, {"mode": "vision", "sections": [1, 1], "n_dims": 4}, "half the last size"),
        ("soft_max", {"x": X, "sinks": X[0]}, {}, r"one sink for each head, \[1\]"),
        ("rope", HEADS, {"ext_factor": 1}, "YaRN needs n_ctx_orig"),
        ("rope", {**HEADS, "freq_factors": [1.0]}, {}, "inputs.freq_factors"),
        ("glu", {"a": X, "b": X[0]}, {}, "equal shapes"),
        ("glu", {"a": X, "b": X}, {"variant": "glue"}, "params.variant"),
        ("soft_max", {"x": X, "mask": X[:2]}, {}, "inputs.mask"),
        ("soft_max", {"x": X}, {"max_bias": 8}, "needs the input 'mask'"),
        ("clamp", {"x": X}, {"min": 1, "max": 0}, "at most max"),
        ("mean", {"x": X[:, :0]}, {}, "at least one element"),
    ],
)
def test_bad_problems_name_their_cause(op, inputs, params, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        ulpwatch.verify(op, inputs, X, params)


def test_an_expert_that_does_not_exist_is_refused():
    with pytest.raises(ulpwatch.InputError, match=r"inputs\.ids: the index 1 is out of range"):
        ulpwatch.verify("mul_mat_id", {"a": X[None], "b": X[None], "ids": [[0, 1, 0]]}, normal(1, 3, 3))


def test_integers_that_float64_cannot_carry_are_refused():
    with pytest.raises(ulpwatch.InputError, match=r"2\*\*53"):
        ulpwatch.verify("sum", {"x": np.int64([[2**53 + 1]])}, np.int64([2**53]))

"""References that need no peer to check. tests/slow compares every op with PyTorch or ggml."""

import math

import numpy as np
import pytest

import ulpwatch
from tests.vectors import each_case
from ulpwatch.tensors.dtypes import DTYPES


@each_case("pad_reflect_1d")
def test_reflection_padding_is_ggmls(case):
    for checks in ([{"rule": "exact"}], None):
        assert ulpwatch.verify(
            "pad_reflect_1d", case["inputs"], case["expected"]["y"], case["params"], checks=checks
        )


@pytest.mark.parametrize("name", DTYPES)
def test_reflection_padding_takes_any_dtype(name):
    x = np.array([[0, 1, 0, 1], [1, 1, 0, 0]]).astype(DTYPES[name])
    params = {"left": 2, "right": 1}
    assert ulpwatch.verify("pad_reflect_1d", {"x": x}, np.pad(x, [(0, 0), (2, 1)], "reflect"), params)
    assert not ulpwatch.verify("pad_reflect_1d", {"x": x}, np.pad(x, [(0, 0), (2, 1)], "edge"), params)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_moved_integers_are_exact_in_all_64_bits(dtype):
    x, params = np.array([2**62 + 1, 2**62 + 3], dtype), {"left": 1, "right": 0}
    assert ulpwatch.verify("pad_reflect_1d", {"x": x}, x[[1, 0, 1]], params)
    assert not ulpwatch.verify("pad_reflect_1d", {"x": x}, x[[0, 0, 1]], params)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("op", "inputs", "params", "message"),
    [
        ("matmull", {}, {}, "op: unknown op 'matmull'. Did you mean 'matmul'"),
        ("matmul", {"a": ones(2, 3)}, {}, "needs the input 'b'"),
        ("matmul", {"a": ones(2, 3), "B": ones(3, 2)}, {}, "unknown matmul input 'B'. Did you mean 'b'"),
        ("matmul", {"a": ones(2, 3), "b": ones(2, 3)}, {}, r"got \[2, 3\] and \[2, 3\]"),
        (
            "matmul",
            {"a": ones(3, 3), "b": ones(3, 3)},
            {},
            r"actual: this matmul has shape \[3, 3\], not \[2, 2\]",
        ),
        ("add", {"a": ones(2, 3), "b": ones(3, 2)}, {}, "unequal"),
        ("conv2d", {"x": ones(1, 2, 2, 3), "weight": ones(1, 1, 1, 2)}, {}, "conv2d needs"),
        ("conv2d", {"x": ones(1, 2, 2, 1), "weight": ones(1, 3, 1, 1)}, {}, "does not fit"),
        ("conv2d", {"x": ones(1, 2, 2, 1), "weight": ones(3, 1, 1, 1), "bias": ones(2)}, {}, "inputs.bias"),
        ("conv2d", {}, {"stride": [0, 1]}, r"params.stride\[0\]"),
        ("sum", {"x": ones(2, 2)}, {"axis": 2}, "axis 2 is out of range"),
        ("softmax", {"x": ones(2, 2)}, {"axes": 1}, "params.axes: unknown key"),
        ("softmax", {"x": ones(2, 2, dtype=np.complex64)}, {}, "takes real numbers"),
        ("rms_norm", {"x": ones(2, 2), "weight": ones(3)}, {}, "inputs.weight: the shape must be"),
        ("attention", {"q": ones(2, 2), "k": ones(2, 3), "v": ones(2, 2)}, {}, "attention needs"),
        (
            "pad_reflect_1d",
            {"x": ones(2, 2)},
            {"left": 0, "right": 2},
            "right = 2 must be narrower than the row",
        ),
        ("pad_reflect_1d", {"x": ones(2, 2)}, {"left": -1, "right": 1}, "params.left"),
        ("pad_reflect_1d", {"x": ones(1, 1, 1, 2, 2)}, {"left": 0, "right": 0}, "1 to 4 dimensions"),
    ],
)
def test_bad_problems_name_their_cause(op, inputs, params, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        ulpwatch.verify(op, inputs, ones(2, 2), params)


FORMULAS = {
    **{name: getattr(math, name) for name in ("exp", "expm1", "tanh", "erf", "sin", "cos", "floor", "ceil")},
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_quick": lambda x: x / (1 + math.exp(-1.702 * x)),
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "softplus": lambda x: math.log1p(math.exp(x)),
    "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
}


@pytest.mark.parametrize("op", FORMULAS)
def test_a_function_is_its_textbook_formula(op):
    x = np.linspace(-4, 4, 101, dtype=np.float32)
    output = np.float32([FORMULAS[op](value) for value in x.tolist()])
    assert ulpwatch.verify(op, {"x": x}, output).status == "passed"
    assert not ulpwatch.verify(op, {"x": x}, output * np.float32(1.001))

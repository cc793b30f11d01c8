"""What TOSA's per-element rules derive from an op."""

import math

import ml_dtypes
import numpy as np
import pytest

import ulpwatch
from ulpwatch import InputError

X = np.linspace(0.25, 4, 61)
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
# Each function, and its allowance from x, the result, one ULP at 1 and the constant of exp.
FUNCTIONS = {
    "exp": (np.exp, lambda x, r, ulp, beta: ulp * r * (beta + 2 * abs(x))),
    "tanh": (np.tanh, lambda x, r, ulp, beta: ulp * np.maximum(abs(r) * 4 * (beta + 2 * abs(x)), 0.5)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda x, r, ulp, beta: ulp * r * 2 * (1 + abs(x))),
    "log": (np.log, lambda x, r, ulp, beta: ulp * np.maximum(5 * abs(r), 0.5)),
    "sin": (np.sin, lambda x, r, ulp, beta: math.sqrt(ulp) * 2 * abs(x)),
    "cos": (np.cos, lambda x, r, ulp, beta: math.sqrt(ulp) * (1 + abs(x))),
}
ARITHMETIC = {
    "add": (np.add, 0.5),
    "mul": (np.multiply, 0.5),
    "reciprocal": (np.reciprocal, 1),
    "rsqrt": (lambda x: x**-0.5, 2),
    "erf": (np.vectorize(math.erf), 5),
}


def check_of(op, inputs, output, rule, params=None, **stated):
    report = ulpwatch.verify(op, inputs, output, params, checks=[{"rule": rule, **stated}])
    return report.to_dict()["checks"][0]


@DTYPES
@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_gets_the_standards_allowance(op, dtype):
    function, allowance = FUNCTIONS[op]
    x = (X if op == "log" else np.concatenate([X, -X, [2**-8]])).astype(dtype).astype(np.float64)
    exact, inputs = function(x), {"x": x.astype(dtype)}
    allowed = allowance(x, exact, float(ml_dtypes.finfo(dtype).eps), 3 if dtype == np.float32 else 1)
    assert check_of(op, inputs, exact.astype(dtype), "tosa_abs_error")["passed"]
    for scale in (0.5, 0.9, 1.1, 2):
        output = (exact + scale * allowed).astype(dtype)
        shares = np.abs(output.astype(np.float64) - exact) / allowed
        check = check_of(op, inputs, output, "tosa_abs_error")
        assert check["value"] == pytest.approx(shares.max())
        assert check["failures"] == np.count_nonzero(shares > 1)


@DTYPES
@pytest.mark.parametrize("op", ARITHMETIC)
def test_arithmetic_gets_the_standards_ulps(op, dtype):
    function, ulps = ARITHMETIC[op]
    inputs = {"a": X.astype(dtype), "b": (X / 3).astype(dtype)} if ulps == 0.5 else {"x": X.astype(dtype)}
    output = function(*(x.astype(np.float64) for x in inputs.values())).astype(dtype)
    check = check_of(op, inputs, output, "tosa_ulp")
    assert check["passed"]
    assert check["limit"] == (max(ulps, 1) if dtype == ml_dtypes.bfloat16 else ulps)
    stepped = (output.view(f"u{output.itemsize}") + int(ulps) + 2).view(dtype)
    assert check_of(op, inputs, stepped, "tosa_ulp")["failures"] == X.size
    assert check_of(op, inputs, stepped, "tosa_ulp", ulp=20)["passed"]


def test_a_product_counts_the_factors_on_its_axis():
    x = np.random.default_rng(0).uniform(0.5, 2, (30, 7)).astype(np.float32)
    check = check_of("prod", {"x": x}, x.prod(0), "tosa_reduce_product", {"axis": 0})
    assert (check["passed"], check["params"]["n"]) == (True, 30)
    wrong = x.prod(0) * np.float32(1 + 2**-17)
    assert check_of("prod", {"x": x}, wrong, "tosa_reduce_product", {"axis": 0})["failures"] == 7


def test_special_values_must_reach_the_output():
    x = np.array([[np.inf, 1], [np.inf, -np.inf], [-np.inf, 1], [1, 2]], np.float32)
    right = np.array([np.inf, np.nan, -np.inf, 3], np.float32)
    assert check_of("sum", {"x": x}, right, "tosa_fp_special")["passed"]
    assert check_of("sum", {"x": x}, np.nan_to_num(right), "tosa_fp_special")["failures"] == 3


def test_an_infinite_allowance_is_reported():
    x, output = np.array([0, 1], np.float32), np.array([7, 0], np.float32)
    report = ulpwatch.verify("log", {"x": x}, output, checks=[{"rule": "tosa_abs_error"}]).to_dict()
    assert report["passed"]
    assert "1 of 2 elements" in next(w["message"] for w in report["warnings"] if w["code"] == "exempt")


@pytest.mark.parametrize(
    ("rule", "without_op", "with_gelu"),
    [
        ("tosa_ulp", "needs `ulp`", "needs `ulp`"),
        ("tosa_abs_error", "needs a `bound`", "not gelu"),
        ("tosa_reduce_product", "needs `n`", "needs `n`"),
        ("tosa_fp_special", "needs a `bound`", "gelu is not one"),
    ],
)
def test_what_cannot_be_derived_is_asked_for(rule, without_op, with_gelu):
    x = X.astype(np.float32)
    with pytest.raises(InputError, match=without_op):
        ulpwatch.compare(x, x, [{"rule": rule}])
    with pytest.raises(InputError, match=with_gelu):
        check_of("gelu", {"x": x}, x, rule)
    with pytest.raises(InputError, match="not float64"):
        ulpwatch.compare(X, X, [{"rule": rule}], X)

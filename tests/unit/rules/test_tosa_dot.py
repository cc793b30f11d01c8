"""TOSA's dot-product rules on real kernels, and what they derive from an op."""

import numpy as np
import pytest

import ulpwatch
from tests.vectors import each_case
from ulpwatch import InputError, tosa

RULES = ["tosa_dot_v1", "tosa_dot_2023"]
SHAPES = {
    "matmul": {"a": [2, 24, 48], "b": [2, 48, 25]},
    "conv2d": {"x": [1, 14, 14, 5], "weight": [8, 3, 3, 5], "bias": [8]},
    "sum": {"x": [1100, 48]},
}


def terms(op, inputs):
    """Each output's products, in the inputs' dtype, with the dot product on the last axis."""
    if op == "sum":
        return inputs["x"]
    if op == "matmul":
        return inputs["a"][..., :, None, :] * inputs["b"].mT[..., None, :, :]
    windows = np.lib.stride_tricks.sliding_window_view(inputs["x"], (3, 3), (1, 2))
    products = np.moveaxis(windows, 3, -1)[:, :, :, None] * inputs["weight"]
    return products.reshape(*products.shape[:4], -1)


def sequential(op, inputs, add=np.add):
    products = np.moveaxis(terms(op, inputs), -1, 0)
    total = products[0]
    for product in products[1:]:
        total = add(total, product)
    return total + inputs["bias"] if "bias" in inputs else total


def truncating_add(first, second):
    exact = first.astype(np.float64) + second
    rounded = exact.astype(first.dtype)
    return np.where(np.abs(rounded) > np.abs(exact), np.nextafter(rounded, 0), rounded)


def verify(op, inputs, output, accumulate=None, params=None, **check):
    precision = {"accumulate": accumulate or output.dtype.name}
    return ulpwatch.verify(op, inputs, output, params, precision, [check]).to_dict()


def outcomes(report):
    return {test["test"]: test["passed"] for test in report["checks"][0]["details"]["tests"]}


def warnings(report):
    return [warning["code"] for warning in report["warnings"]]


@pytest.mark.parametrize("data_set", range(6))
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize("rule", RULES)
def test_a_sequential_kernel_passes(rule, op, dtype, data_set):
    inputs = tosa.generate(op, SHAPES[op], data_set, dtype=dtype)
    report = verify(op, inputs, sequential(op, inputs), rule=rule, s=data_set)
    assert report["passed"], report["checks"]
    assert report["warnings"] == []
    assert report["checks"][0]["params"]["s"] == data_set


@pytest.mark.parametrize("rule", RULES)
def test_a_truncating_accumulator_fails_on_bias(rule):
    inputs = {"x": np.abs(tosa.generate("sum", SHAPES["sum"], 3)["x"])}
    assert verify("sum", inputs, sequential("sum", inputs), rule=rule, s=3)["passed"]
    report = verify("sum", inputs, sequential("sum", inputs, truncating_add), rule=rule, s=3)
    assert outcomes(report) == {"element": True, "bias": False, "variance": None}
    assert report["warnings"] == []


@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("offsets", "expected"),
    [
        ([3], {"element": True, "bias": False, "variance": None}),
        ([20, -20], {"element": True, "bias": True, "variance": False}),
        ([400, *[0] * 5000], {"element": False, "bias": None, "variance": None}),
    ],
    ids=["biased", "noisy", "outlier"],
)
def test_a_fault_fails_its_own_test(op, rule, offsets, expected):
    inputs = tosa.generate(op, SHAPES[op], 5)
    correct = sequential(op, inputs)
    shift = np.resize(offsets, correct.shape) * tosa.dot_bound(op, inputs, rule=rule) * 2.0**-24
    report = verify(op, inputs, (correct + shift).astype(np.float32), rule=rule, s=5)
    (check,) = report["checks"]
    (failed,) = [test for test in check["details"]["tests"] if test["passed"] is False]
    assert outcomes(report) == expected
    assert (check["reason"], check["value"], check["limit"]) == (
        failed["test"],
        failed["value"],
        failed["limit"],
    )
    assert failed["value"] > failed["limit"]


def test_a_half_accumulator_must_be_declared():
    inputs = tosa.generate("matmul", SHAPES["matmul"], 2, dtype="float16")
    output = sequential("matmul", inputs)
    assert verify("matmul", inputs, output, "float16", rule="tosa_dot_v1", s=2)["passed"]
    assert not ulpwatch.verify("matmul", inputs, output, checks=[{"rule": "tosa_dot_v1", "s": 2}]).passed


@pytest.mark.parametrize(("scale", "expected"), [(1, []), (1 + 2**-21, ["few_outputs"]), (2, [])])
def test_few_outputs_are_mentioned_only_when_a_sum_fails(scale, expected):
    inputs = {"x": np.ones((100, 16), np.float32)}
    report = verify("sum", inputs, np.full(100, 16 * scale, np.float32), rule="tosa_dot_2023")
    assert (report["passed"], warnings(report)) == (scale == 1, expected)


def test_elements_that_overflow_are_exempt_and_the_report_says_so():
    inputs = {"x": np.array([[60_000, -60_000], [1, 2]], np.float16)}
    report = verify("sum", inputs, np.array([5, 3], np.float16), rule="tosa_dot_v1")
    assert (report["passed"], warnings(report)) == (True, ["exempt"])
    assert report["checks"][0]["details"]["exempt"] == 1


def test_one_nan_in_an_image_does_not_exempt_the_other_outputs():
    inputs = tosa.generate("conv2d", SHAPES["conv2d"], 3)
    inputs["x"][0, 0, 0, 0] = np.nan
    output = sequential("conv2d", inputs)
    assert verify("conv2d", inputs, output, rule="tosa_dot_v1")["passed"]
    output[0, -1, -1, 0] += 1
    assert verify("conv2d", inputs, output, rule="tosa_dot_v1")["checks"][0]["failures"] == 1


def test_checks_in_one_case_keep_their_own_bounds():
    inputs = tosa.generate("conv2d", SHAPES["conv2d"], 3)
    output = sequential("conv2d", inputs)
    checks = [
        {"rule": "tosa_dot_v1"},
        {"rule": "tosa_dot_v1", "local_bound": True},
        {"rule": "tosa_dot_2023"},
    ]
    together = ulpwatch.verify("conv2d", inputs, output, checks=checks).to_dict()["checks"]
    assert together == [verify("conv2d", inputs, output, **check)["checks"][0] for check in checks]
    assert together[0]["value"] < together[1]["value"]


@pytest.mark.parametrize(("data_set", "ksb"), [(1, 46), (2, 45)])
def test_only_a_nonzero_bias_lengthens_the_sum(data_set, ksb):
    inputs = tosa.generate("conv2d", SHAPES["conv2d"], data_set)
    params = verify("conv2d", inputs, sequential("conv2d", inputs), rule="tosa_dot_v1")["checks"][0]["params"]
    assert (params["s"], params["ksb"], params["abs_bound"]) == (-1, ksb, 6 * ksb)


@each_case("tosa_dot_v1_limits")
def test_the_limits_are_arms(case):
    given = case["params"]
    types = {"output_dtype": given["out_dtype"], "accumulate": given["acc_dtype"]}
    limits = tosa.dot_limits(given["ks"], given["in_dtype"], nonzero_bias=given["nonzero_bias"], **types)
    assert limits == case["expected"]
    ones = np.ones((1, 1, 1, given["ks"]), given["in_dtype"])
    output = np.full((1, 1, 1, 1), given["nonzero_bias"], given["out_dtype"])
    inputs = {"x": ones, "weight": ones, "bias": output.ravel()}
    derived = verify("conv2d", inputs, output, given["acc_dtype"], rule="tosa_dot_v1")["checks"][0]["params"]
    assert {name: derived[name] for name in limits} == case["expected"]


@each_case("tosa_bound")
def test_the_bound_and_the_reference_are_arms(case):
    given = case["params"]
    op = {"MATMUL": "matmul", "CONV2D": "conv2d", "REDUCE_SUM": "sum"}[given["op"]]
    inputs = {
        name: case["inputs"][role]
        for name, role in zip(SHAPES[op], ["input", "weight", "bias"], strict=False)
    }
    params = {name: given[name] for name in ("axis", "pad", "stride", "dilation") if name in given}
    reference, expected = (case["expected"][name].squeeze(given.get("axis", ())) for name in ("ref", "bound"))
    bound = tosa.dot_bound(op, inputs, params, local_bound=given.get("local_bound", False))
    np.testing.assert_allclose(bound, expected, rtol=1e-9, strict=True)
    close = [{"rule": "allclose", "rtol": 1e-9, "atol": 1e-9}]
    ulpwatch.assert_op(op, inputs, reference, params, checks=close)


ONES = np.ones(4, np.float32)
V1 = {"rule": "tosa_dot_v1", "abs_bound": 2, "variance_bound": 1.6}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ulpwatch.compare(ONES, ONES, [V1]), "needs a `bound` tensor"),
        (lambda: ulpwatch.compare(ONES, ONES, [{"rule": "tosa_dot_v1", "ksb": 1}], ONES), "`abs_bound`"),
        (lambda: ulpwatch.compare(np.ones(4), ONES, [V1], ONES), "not float64"),
        (lambda: verify("exp", {"x": ONES}, ONES, **V1), "exp is not one"),
        (lambda: verify("sum", {"x": np.ones((4, 2), np.int8)}, ONES, **V1), "x is int8"),
        (lambda: verify("sum", {"x": ONES[:, None]}, ONES, "float16", **V1), "`accumulate` is float16"),
        (lambda: tosa.check_elements(ONES, ONES, ONES[:2], V1), "bound is"),
        (lambda: tosa.check_elements(ONES, ONES, ONES, {"rule": "exact"}), "unknown dot-product rule"),
        (lambda: tosa.check_sums(ONES, {"rule": "tosa_dot_2023"}), "needs `ks`"),
        (lambda: tosa.check_sums(ONES * 1j, V1), "real numbers"),
        (lambda: tosa.check_sums(ONES, "tosa_dot_v1"), "expected a check"),
        (lambda: tosa.dot_limits(-1, "float32"), "ks: "),
        (lambda: tosa.dot_limits(4, "float32", accumulate="int32"), "float accumulator"),
        (lambda: tosa.dot_bound("sum", {"x": ONES}, rule="tosa_ulp"), "rule: "),
        (lambda: tosa.dot_bound("sum", [ONES]), "tensors by name"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("check", [V1, {**V1, "s": 3}, {"rule": "tosa_dot_2023", "ks": 4}])
def test_the_sum_test_alone_fails_nan(check):
    assert tosa.check_sums([0.5, -0.5], check)
    assert not tosa.check_sums([0.5, np.nan], check)

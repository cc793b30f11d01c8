"""The bias test, the verdict's details, and the dtypes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import ulpwatch
from tests.unit.rules.emulated import KERNELS, F, inputs_for, sequential, truncated
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext
from ulpwatch.scan.judge import judge
from ulpwatch.tensors.rounding import round_to


def verdict(*args, **keywords):
    return ulpwatch.verify(*args, **keywords).to_dict()["checks"][0]


def computed(op, dtype, length=512, rows=16, data="normal"):
    inputs = inputs_for(op, data, length, dtype, np.random.default_rng(1), rows)
    return inputs, KERNELS[op](sequential, **inputs)


@pytest.mark.parametrize("dtype", [np.float16])
@pytest.mark.parametrize("op", ["matmul", "softmax"])
def test_truncation_in_place_of_rounding_fails(op, dtype):
    inputs, output = computed(op, dtype, rows=64)
    assert verdict(op, inputs, output.astype(dtype))["passed"]
    assert not verdict(op, inputs, truncated(output, dtype))["passed"]


@pytest.mark.parametrize("rows", [slice(None), 0])
def test_a_scale_error_within_every_allowance_is_a_bias(rows):
    inputs, output = computed("rms_norm", bfloat16, 2048, data="uniform")
    inputs["x"], output = inputs["x"][rows], output[rows]
    assert verdict("rms_norm", inputs, output.astype(bfloat16))["passed"]
    check = verdict("rms_norm", inputs, (output * F(0.998)).astype(bfloat16))
    element, bias = check["details"]["tests"]
    assert (check["reason"], check["failures"], check["details"]["certainty"]) == ("bias", 0, "likely")
    assert element["passed"]
    assert bias == {"test": "bias", "value": check["value"], "limit": check["limit"], "passed": False}


def test_an_intermediate_that_errs_alike_everywhere_is_no_bias():
    rng = np.random.default_rng(2)
    x = rng.permutation(np.repeat([1, -2], [3000, 1096])).astype(bfloat16)
    inputs = {"x": x, "weight": rng.standard_normal(4096).astype(bfloat16)}
    assert verdict("rms_norm", inputs, KERNELS["rms_norm"](sequential, **inputs).astype(bfloat16))["passed"]


@pytest.mark.parametrize(("op", "factor", "shift"), [("rms_norm", 1.002, 0), ("layer_norm", 1, 0.001)])
def test_inputs_that_are_almost_normalised_may_round_back_to_themselves(op, factor, shift):
    x, weight = np.random.default_rng(6).standard_normal((2, 16384))
    x = (x - x.mean()) / x.std() * factor + shift
    inputs = {"x": x.astype(bfloat16), "weight": (1 + weight / 10).astype(bfloat16)}
    assert verdict(op, inputs, KERNELS[op](sequential, **inputs).astype(bfloat16))["passed"]


def test_a_weight_near_one_may_round_every_output_the_same_way():
    inputs = computed("rms_norm", bfloat16, 4096, data="uniform")[0]
    inputs["weight"] = np.full(4096, 1 - 2.0**-8, bfloat16)
    assert verdict("rms_norm", inputs, KERNELS["rms_norm"](sequential, **inputs).astype(bfloat16))["passed"]


@pytest.mark.parametrize("x", [F([0.3, 0.5]), np.full(5000, 0.3, F)])
def test_the_bias_test_needs_enough_different_elements(x):
    check = verdict("exp", {"x": x}, np.nextafter(np.exp(x), F(9)))
    assert check["passed"]
    assert check["details"]["tests"][1] == {"test": "bias", "value": None, "limit": None, "passed": None}


def test_an_exact_tie_must_round_to_even():
    inputs = {"a": np.float16([2048]), "b": np.float16([1])}
    assert verdict("add", inputs, np.float16([2048]))["passed"]
    assert not verdict("add", inputs, np.float16([2050]))["passed"]


@pytest.mark.parametrize("selection", [{}, {"elements_to_validate": 20}])
@pytest.mark.parametrize("op", KERNELS)
def test_the_terms_add_up_to_the_allowance_at_the_worst_element(op, selection):
    inputs, output = computed(op, F, rows=40)
    check = verdict(op, inputs, output, **selection)
    details = check["details"]
    assert details["certainty"] is None
    index, allowance = tuple(details["worst_index"]), sum(details["terms"].values())
    output[index] += 1000 * allowance
    spoilt = verdict(op, inputs, output, **selection)
    assert spoilt["value"] == pytest.approx(1000, abs=2)
    assert (spoilt["details"]["worst_index"], spoilt["details"]["terms"]) == (list(index), details["terms"])


def test_a_failure_is_certain_only_beyond_the_worst_case():
    inputs, output = computed("matmul", F, 4096, data="uniform")
    for error, certainty in ((3e-5, "likely"), (1e-3, "certain"), (np.nan, "certain")):
        assert verdict("matmul", inputs, output * F(1 + error))["details"]["certainty"] == certainty


def test_a_sampled_noise_is_all_that_auto_needs():
    expected = np.random.default_rng(3).uniform(1, 2, 2000)
    rules = resolve_checks([{"rule": "auto"}], CheckContext(np.dtype(F), traced=True))
    checks = [
        judge((expected + error).astype(F), expected, rules, {"noise": np.full(2000, 1e-5)}).checks[0]
        for error in (5e-6, 1.5e-5, 1e-4)
    ]
    assert [check.reason for check in checks] == [None, "bias", "element"]
    assert checks[2].details["certainty"] == "likely"
    assert checks[0].details["terms"] == {"output_rounding": 2.0**-24, "arithmetic": 2e-5}


def test_one_float64_input_asks_for_float64_arithmetic():
    a, b = np.random.default_rng(4).standard_normal((2, 32, 32))
    inputs = {"a": a, "b": b.astype(F)}
    assert verdict("matmul", inputs, a @ inputs["b"])["passed"]
    assert not verdict("matmul", inputs, (a.astype(F) @ inputs["b"]).astype(np.float64))["passed"]


@pytest.mark.parametrize("output", [F, bfloat16, float8_e4m3fn, float8_e5m2])
def test_float8_and_mixed_operands_are_judged(output):
    a, b = np.random.default_rng(5).standard_normal((2, 64, 64))
    inputs = {"a": a.astype(float8_e4m3fn), "b": b.astype(np.float16)}
    result = KERNELS["matmul"](sequential, **inputs)
    assert verdict("matmul", inputs, round_to(result, np.dtype(output)))["passed"]
    assert not verdict("matmul", inputs, round_to(result * F(1.002), np.dtype(output)))["passed"]


@pytest.mark.parametrize("op", ["add", "mul", "sum"])
def test_arithmetic_refuses_a_bool_output(op):
    flags = np.ones((2, 2), bool)
    inputs, output = ({"x": flags}, flags[0]) if op == "sum" else ({"a": flags, "b": flags}, flags)
    with pytest.raises(ulpwatch.InputError, match="bool"):
        ulpwatch.verify(op, inputs, output)
    assert verdict("cont", {"x": flags}, flags)["passed"]


@pytest.mark.parametrize(
    ("total", "allowed"),
    [(65500, [65504]), (65519.99, [65504, np.inf]), (65520.01, [65504, np.inf]), (65536, [np.inf])],
)
def test_either_side_of_the_overflow_threshold_is_allowed_only_near_it(total, allowed):
    x = np.full(64, total / 64, F)
    outputs = (65504, np.inf, -np.inf, np.nan)
    assert [y for y in outputs if verdict("sum", {"x": x}, np.float16(y))["passed"]] == allowed


def test_a_saturating_output_with_an_infinity_must_keep_it():
    assert not verdict("exp", {"x": F([np.inf])}, np.array([57344], float8_e5m2))["passed"]

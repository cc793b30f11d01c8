"""A verdict that could not have failed is no pass."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ulpwatch
from ulpwatch.report.schema import ReportIn

F = np.float32
NARROW = {"accumulate": "bfloat16"}
LONG = np.random.default_rng(0).random((4, 8192)).astype(bfloat16)


def summed(x):
    return x.astype(F).sum(-1)


@pytest.mark.parametrize("selection", [{}, {"elements_to_validate": 2}])
@pytest.mark.parametrize("actual", [summed(LONG), np.zeros(4, F)], ids=["right", "zeros"])
def test_an_allowance_as_large_as_the_result_gives_no_verdict(actual, selection):
    report = ulpwatch.verify("sum", {"x": LONG}, actual, precision=NARROW, **selection)
    assert (report.status, report.passed, bool(report)) == ("unchecked", False, False)
    assert ReportIn.parse(report.to_dict()).verdict == "unchecked"
    with pytest.raises(AssertionError, match=r"(?s)UNCHECKED.*all-zero output would pass.*wider accumulator"):
        ulpwatch.assert_op("sum", {"x": LONG}, actual, precision=NARROW, **selection)


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_one_special_value_vouches_for_no_other_element(special):
    x, zeros = LONG.copy(), np.zeros(4, F)
    x[0, 0] = zeros[0] = special
    assert ulpwatch.verify("sum", {"x": x}, zeros, precision=NARROW).status == "unchecked"


def test_no_declaration_is_offered_under_which_anything_would_pass():
    x = (200 + 2 * np.random.default_rng(0).standard_normal((32, 4096))).astype(F)
    actual = (x - x.mean(-1, keepdims=True)) / np.roll(x.std(-1, keepdims=True), 1)
    assert ulpwatch.verify("layer_norm", {"x": x}, actual, precision=NARROW).status == "unchecked"
    assert "declared" not in ulpwatch.verify("layer_norm", {"x": x}, actual).summary()


def test_an_output_beyond_even_that_allowance_fails():
    assert ulpwatch.verify("sum", {"x": LONG}, np.full(4, np.nan, F), precision=NARROW).status == "failed"


def test_a_second_rule_that_rejects_zeros_restores_the_verdict():
    checks = [{"rule": "auto"}, {"rule": "allclose", "rtol": 0.1}]
    assert ulpwatch.verify("sum", {"x": LONG}, summed(LONG), precision=NARROW, checks=checks)


@pytest.mark.parametrize(
    ("op", "x", "precision"),
    [
        ("relu", F([-1, -2]), None),
        ("sum", F([[0.1, 0.2, -0.3]]), None),
        ("sum", np.sin(np.arange(4096, dtype=F) * F(np.pi / 32))[None], None),
        ("gelu", F([-9, -10]), None),
        ("exp", F([-100, -120]), {"flush_to_zero": True}),
        ("exp", np.float16([-30, -40]), None),
    ],
)
def test_a_reference_that_is_about_zero_may_pass(op, x, precision):
    zeros = np.zeros(x.shape[:-1] if op == "sum" else x.shape, x.dtype)
    report = ulpwatch.verify(op, {"x": x}, zeros, precision=precision).to_dict()
    assert (report["status"], [warning["code"] for warning in report["warnings"]]) == ("passed", ["vacuous"])


def test_a_group_with_such_a_part_is_unchecked_unless_another_failed():
    short = LONG[:, :4]
    inputs = [{"x": short}, {"x": LONG}, {"x": short}]
    report = ulpwatch.verify("sum", inputs, [summed(x["x"]) for x in inputs], precision=NARROW)
    assert (report.status, bool(report), report.to_dict()["shows"]) == ("unchecked", False, "1")
    assert report.summary().startswith("UNCHECKED: In 1: An all-zero output would pass too")
    assert ReportIn.parse(report.to_dict()).verdict == "unchecked"
    report = ulpwatch.verify("sum", inputs, [summed(short), summed(LONG), -summed(short)], precision=NARROW)
    assert report.summary().startswith("FAILED: 1 of 3 parts failed: 2.")


def test_a_client_cannot_call_it_a_pass():
    report = ulpwatch.verify("sum", {"x": LONG}, summed(LONG), precision=NARROW).to_dict()
    with pytest.raises(ulpwatch.InputError, match="gave no verdict"):
        ReportIn.parse({**report, "passed": True, "status": "passed"})


def test_the_warnings_of_parts_reach_the_top():
    zeros, ones = np.zeros(3, F), np.ones(3, F)
    members = {**{f"grad{number}": zeros for number in range(7)}, "loss": ones}
    report = ulpwatch.assert_close(members, members)
    message = "In grad0, grad1, grad2, grad3, grad4 and 2 more: An all-zero output would pass this check."
    assert report.to_dict()["warnings"] == [{"code": "vacuous", "message": message}]
    assert report.summary().count("all-zero") == 1


@pytest.mark.parametrize("factors", [[1e30, 1e30, 1e-30, 1e-30], [1e-30, 1e30, 1e-30, 1e30]])
def test_a_product_that_leaves_the_range_on_the_way_is_no_failure_and_no_pass(factors):
    x = F([factors, [2, 3, 4, 5]])
    assert ulpwatch.verify("prod", {"x": x}, x.astype(float).prod(-1).astype(F))
    report = ulpwatch.verify("prod", {"x": x}, F([np.inf, 120]))
    assert (report.status, bool(report)) == ("unchecked", False)
    assert "leaves the accumulator's range" in report.summary()
    assert ulpwatch.verify("prod", {"x": x}, F([np.inf, 121])).status == "failed"

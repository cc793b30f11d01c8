"""Each rule against what its upstream implementation answered."""

import numpy as np
import pytest

import ulpwatch
from tests.vectors import answer, assert_figure, each_case, load
from ulpwatch import tosa

each_mode = pytest.mark.parametrize("mode", ["strict", "compat"])


def check_of(rule, case, mode, keep=..., **params):
    tensors = {name: tensor[keep] for name, tensor in case["inputs"].items()}
    checks = [{"rule": rule, "mode": mode, **(params or case["params"])}]
    return ulpwatch.compare(tensors["dev"], tensors["ref"], checks, tensors.get("bound")).to_dict()["checks"][
        0
    ]


def assert_rejects_exactly(rule, case, mode, accepted, **params):
    assert check_of(rule, case, mode, accepted, **params)["failures"] == 0
    assert check_of(rule, case, mode, ~accepted, **params)["failures"] == np.count_nonzero(~accepted)


@each_mode
@each_case("almost_equal_float", "almost_equal_fp8_int_complex")
def test_almost_equal(case, mode):
    match = answer(case, mode)["match"]
    assert_rejects_exactly("almost_equal", case, mode, match)
    assert check_of("almost_equal", case, mode)["passed"] == match.all()


@each_mode
@each_case("rms")
def test_rms(case, mode):
    check, expected = check_of("rms", case, mode), answer(case, mode)
    assert check["passed"] == expected["passed"]
    for name, reported in {"value": check["value"], **check["details"]}.items():
        assert_figure(reported, expected[name], rel=1e-6)


@each_mode
@each_case("ggml_relative")
def test_ggml_relative(case, mode):
    expected, tolerance = answer(case, mode), case["params"]["tolerance"]
    assert_rejects_exactly("ggml_relative", case, mode, expected["match"], tolerance=tolerance)
    assert check_of("ggml_relative", case, mode, tolerance=tolerance)["failures"] == expected["mismatches"]


@each_mode
@each_case("ggml_nmse")
def test_ggml_nmse(case, mode):
    check, expected = check_of("ggml_nmse", case, mode), answer(case, mode)
    assert (check["passed"], check["reason"]) == (expected["passed"], expected["reason"])
    assert_figure(check["value"], expected["value"], rel=1e-9)


@each_case("tosa_dot_2023_float16", "tosa_dot_2023_float32")
def test_tosa_dot_2023(case):
    check, expected = check_of("tosa_dot_2023", case, "strict"), answer(case, "strict")
    assert (check["passed"], check["reason"]) == (expected["passed"], expected["reason"])
    assert_rejects_exactly("tosa_dot_2023", case, "strict", expected["valid"])
    assert_figure(check["details"]["err_sum"], expected["err_sum"], rel=1e-9, absolute=1e-9)
    assert_figure(check["details"]["err_sum_sq"], expected["err_sum_sq"], rel=1e-9)
    errors = assert_public_tests_agree("tosa_dot_2023", case)
    np.testing.assert_allclose(errors, expected["errors"], rtol=1e-9)


@each_case("tosa_dot_v1")
def test_tosa_dot_v1(case):
    check, expected = check_of("tosa_dot_v1", case, "strict"), answer(case, "strict")
    assert (check["passed"], check["reason"]) == (expected["passed"], expected["reason"])
    assert_rejects_exactly("tosa_dot_v1", case, "strict", expected["valid"])
    assert_public_tests_agree("tosa_dot_v1", case)


def assert_public_tests_agree(rule, case):
    check, inputs = {"rule": rule, **case["params"]}, case["inputs"]
    elements, expected = (
        tosa.check_elements(inputs["dev"], inputs["ref"], inputs["bound"], check),
        answer(case, "strict"),
    )
    np.testing.assert_array_equal(elements.valid, expected["valid"])
    assert (tosa.check_sums(elements.errors, check).reason if elements else "element") == expected["reason"]
    return elements.errors


def assert_matches(rule, case):
    match = answer(case, "strict")["match"]
    assert_rejects_exactly(rule, case, "strict", match)
    assert check_of(rule, case, "strict")["passed"] == match.all()


@each_case("tosa_ulp")
def test_tosa_ulp(case):
    assert_matches("tosa_ulp", case)


@each_case("tosa_abs_error")
def test_tosa_abs_error(case):
    assert_matches("tosa_abs_error", case)


@each_case("tosa_reduce_product")
def test_tosa_reduce_product(case):
    assert_matches("tosa_reduce_product", case)


@each_case("tosa_fp_special")
def test_tosa_fp_special(case):
    assert_matches("tosa_fp_special", case)


@pytest.mark.parametrize(
    ("rule", "vectors"),
    [("tosa_dot_2023", "tosa_dot_2023_float32")]
    + [(f"tosa_{x}",) * 2 for x in ("dot_v1", "ulp", "abs_error", "reduce_product", "fp_special")],
)
def test_a_tosa_rule_is_the_same_in_both_modes(rule, vectors):
    cases = load(vectors)
    assert not any("strict" in case for case in cases)
    for case in cases[::10]:
        strict, compat = (check_of(rule, case, mode) for mode in ("strict", "compat"))
        assert {**strict, "params": None} == {**compat, "params": None}

"""Each rule against what its upstream implementation answered."""

import numpy as np
import pytest

import ulpwatch
from tests.vectors import answer, assert_figure, each_case
from ulpwatch.comparison.block import make_block
from ulpwatch.rules.tosa import TosaDot2023

pytestmark = [pytest.mark.parametrize("mode", ["strict", "compat"]), pytest.mark.usefixtures("either_scan")]


def check_of(rule, case, mode, keep=..., **params):
    tensors = {name: tensor[keep] for name, tensor in case["inputs"].items()}
    checks = [{"rule": rule, "mode": mode, **(params or case["params"])}]
    return ulpwatch.compare(tensors["dev"], tensors["ref"], checks, tensors.get("bound")).to_dict()["checks"][
        0
    ]


def assert_rejects_exactly(rule, case, mode, accepted, **params):
    assert check_of(rule, case, mode, accepted, **params)["failures"] == 0
    assert check_of(rule, case, mode, ~accepted, **params)["failures"] == np.count_nonzero(~accepted)


@each_case("almost_equal_float", "almost_equal_fp8_int_complex")
def test_almost_equal(case, mode):
    match = answer(case, mode)["match"]
    assert_rejects_exactly("almost_equal", case, mode, match)
    assert check_of("almost_equal", case, mode)["passed"] == match.all()


@each_case("rms")
def test_rms(case, mode):
    check, expected = check_of("rms", case, mode), answer(case, mode)
    assert check["passed"] == expected["passed"]
    for name, reported in {"value": check["value"], **check["details"]}.items():
        assert_figure(reported, expected[name], rel=1e-6)


@each_case("ggml_relative")
def test_ggml_relative(case, mode):
    expected, tolerance = answer(case, mode), case["params"]["tolerance"]
    assert_rejects_exactly("ggml_relative", case, mode, expected["match"], tolerance=tolerance)
    assert check_of("ggml_relative", case, mode, tolerance=tolerance)["failures"] == expected["mismatches"]


@each_case("ggml_nmse")
def test_ggml_nmse(case, mode):
    check, expected = check_of("ggml_nmse", case, mode), answer(case, mode)
    assert (check["passed"], check["reason"]) == (expected["passed"], expected["reason"])
    assert_figure(check["value"], expected["value"], rel=1e-9)


@each_case("tosa_dot_2023_float16", "tosa_dot_2023_float32")
def test_tosa_dot_2023(case, mode):
    check, expected, inputs = check_of("tosa_dot_2023", case, mode), answer(case, mode), case["inputs"]
    assert (check["passed"], check["reason"]) == (expected["passed"], expected["reason"])
    assert_rejects_exactly("tosa_dot_2023", case, mode, expected["valid"])
    assert_figure(check["details"]["err_sum"], expected["err_sum"], rel=1e-9, absolute=1e-9)
    assert_figure(check["details"]["err_sum_sq"], expected["err_sum_sq"], rel=1e-9)
    with np.errstate(all="ignore"):
        block = make_block(inputs["dev"], inputs["ref"], {"bound": inputs["bound"]})
        errors, valid = TosaDot2023.parse(case["params"]).scaled_errors(block)
    np.testing.assert_allclose(np.where(valid, errors, 0), expected["errors"], rtol=1e-9)

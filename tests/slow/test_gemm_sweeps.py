"""The GEMM's two paths on random problems, and the checks on all of Tensile's recorded answers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulpwatch
from tests.unit.ops import test_gemm
from tests.unit.ops.test_gemm import FLOATS, column_major, normal
from tests.vectors import each_case
from ulpwatch.ops.gemm_params import GEMM_ACTIVATIONS
from ulpwatch.tensile import is_fast_path_eligible, reference_gemm


@st.composite
def eligible_problems(draw):
    batch, m, n, k = (draw(st.integers(1, most)) for most in (3, 9, 9, 70))
    params = draw(
        st.fixed_dictionaries(
            {
                "trans_a": st.booleans(),
                "trans_b": st.booleans(),
                "alpha": st.sampled_from([1, 0, 2, -0.3]),
                "beta": st.sampled_from([0, 1, 0.7]),
                "activation": st.sampled_from(list(GEMM_ACTIVATIONS)),
                "activation_args": st.just([0.25, 1.5]),
                "vector_axis": st.sampled_from("mn"),
            }
        )
    )
    length = m if params["vector_axis"] == "m" else n
    optional = {"bias": (batch, length), "alpha_vec": (length,), "scale_a": (m,), "scale_b": (n,)}
    shapes = {
        "a": (batch, k, m) if params["trans_a"] else (batch, m, k),
        "b": (batch, n, k) if params["trans_b"] else (batch, k, n),
        "c": (batch, m, n),
        **{name: shape for name, shape in optional.items() if draw(st.booleans())},
    }
    inputs = {
        name: normal(*shape, dtype=draw(st.sampled_from(FLOATS)), seed=draw(st.integers(0, 99))) / 2
        for name, shape in shapes.items()
    }
    return inputs | {name: column_major(inputs[name]) for name in "abc"}, params


@given(eligible_problems())
def test_the_two_paths_agree_up_to_rounding(problem):
    inputs, params = problem
    assert is_fast_path_eligible(inputs, inputs["c"], params)
    fast, general = (
        reference_gemm(inputs, {**params, "fast_path": on}, dtype="float32") for on in (True, False)
    )
    np.testing.assert_allclose(fast, general, rtol=1e-4, atol=2e-5)
    for result in (fast, general):
        ulpwatch.assert_op("gemm", inputs, result, params)


@each_case("gemm")
@pytest.mark.parametrize("checks", [None, test_gemm.TENSILE], ids=["auto", "almost_equal"])
@pytest.mark.usefixtures("seldom_diagnosed")
def test_tensiles_answers_pass_and_a_wrong_element_fails(case, checks):
    test_gemm.test_tensiles_answers_pass_and_a_wrong_element_fails(case, checks)

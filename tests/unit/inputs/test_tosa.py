"""TOSA's data sets against Arm's generator."""

import numpy as np
import pytest

from tests.vectors import each_case
from ulpwatch import InputError, tosa


def problem_of(params):
    """The op, its parameters, the name of the case's operand, and shapes that fit around it."""
    shape, ks, operand = params["shape"], params["ks"], params["operand"]
    if params["op"] == "REDUCE_SUM":
        return "sum", {"axis": params["axis"]}, "x", {"x": shape}
    if params["op"] == "MATMUL":
        name = "ab"[operand]
        return "matmul", {}, name, {"a": [1, ks], "b": [ks, 1], name: shape}
    name, (height, width) = ["x", "weight", "bias"][operand], params["kernel"]
    window = [shape[0], height, width, ks // (height * width)]
    return "conv2d", {"pad": [3] * 4}, name, {"x": window, "weight": window, name: shape}


@each_case("tosa_generator")
def test_every_bit_is_arms(case):
    given, expected = case["params"], case["expected"]["data"]
    op, params, name, shapes = problem_of(given)
    inputs = tosa.generate(
        op, shapes, given["s"], params, dtype=given["dtype"], output_dtype=given["out_dtype"]
    )
    assert (inputs[name].dtype, inputs[name].shape) == (expected.dtype, expected.shape)
    assert inputs[name].tobytes() == expected.tobytes()


def test_a_long_stream_follows_the_recurrence():
    count, multiplier = 70_001, (8 * 15 + 1) * 0x705A5E75
    state, draws = 1, []
    for _ in range(count):
        state = (state * multiplier + 1) % 2**32
        draws.append(float(np.float32(state % 2**31)) / 2**31 * (-1 if state >> 31 else 1))
    expected = (2.0**64 - 2.0**40) / np.sqrt(count + 1) * np.array(draws)
    np.testing.assert_array_equal(tosa.generate("sum", {"x": [count]}, 5)["x"], expected.astype(np.float32))


@pytest.mark.parametrize("data_set", range(6))
def test_a_vector_is_a_matrix_of_one_row_or_column(data_set):
    vectors = tosa.generate("matmul", {"a": [9], "b": [9]}, data_set)
    matrices = tosa.generate("matmul", {"a": [1, 9], "b": [9, 1]}, data_set)
    for name in "ab":
        np.testing.assert_array_equal(vectors[name], matrices[name].ravel())


@pytest.mark.parametrize(
    ("op", "shapes", "data_set", "types", "message"),
    [
        ("exp", {"x": [4]}, 0, {}, "none for exp"),
        ("sum", {"x": [4]}, 6, {}, "0 to 5"),
        ("sum", {"x": [4]}, -1, {}, "0 to 5"),
        ("sum", {"x": [4]}, 1.0, {}, "0 to 5"),
        ("sum", {"x": [4, 0]}, 1, {}, "at least one term"),
        ("sum", {"x": [-4]}, 1, {}, r"shapes.x\[0\]"),
        ("sum", {"x": [2**20, 2**20]}, 1, {}, "at most"),
        ("sum", {"y": [4]}, 1, {}, "unknown sum input 'y'"),
        ("sum", {"x": [4]}, 1, {"dtype": "int8"}, "not int8"),
        ("sum", {"x": [4]}, 1, {"output_dtype": np.float16}, "no data for float32 to float16"),
    ],
)
def test_what_tosa_does_not_define_is_refused(op, shapes, data_set, types, message):
    with pytest.raises(InputError, match=message):
        tosa.generate(op, shapes, data_set, **types)

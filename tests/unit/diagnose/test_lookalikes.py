"""Faults that resemble another cause."""

import re

import numpy as np
import pytest

import ulpwatch
from tests.unit.diagnose.samples import BFLOAT16, causes, compared, normal, reference, spoiled, verified

S = np.s_


def in_bfloat16(x):
    return x.astype(BFLOAT16).astype(np.float32)


def narrow_total(terms):
    total = np.zeros((len(terms), 1), np.float32)
    for column in terms.T:
        total = in_bfloat16(total + column[:, None])
    return total


@pytest.mark.parametrize(
    ("shape", "where", "block"),
    [
        ((19, 32), S[:, 16:], "rows 0 to 18, columns 16 to 31"),
        ((33, 47), S[:, 5], "rows 0 to 32, column 5"),
        ((8, 16, 4), S[:, 4:8], "axis-0 slices 0 to 7, rows 4 to 7, columns 0 to 3"),
    ],
)
def test_one_band_is_no_period(shape, where, block):
    expected = normal(*shape)
    assert compared(spoiled(expected, where), expected) == [("tile", f"Only one block is wrong: {block}.")]


def test_adjacent_lanes_are_given_as_a_range():
    expected = normal(1024)
    assert compared(spoiled(expected, np.arange(1024) % 32 >= 16), expected) == [
        ("periodic", "Only 16 elements in every 32 are wrong: index mod 32 = 16 to 31.")
    ]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (S[8960:], "Only the last 210 elements are wrong: 9,170 = 35 x 256 + 210."),
        (S[256:512], "Only one block is wrong: elements 256 to 511 in row-major order."),
    ],
)
def test_a_run_of_the_flattened_tensor_is_not_widened_to_rows(where, message):
    expected = normal(70 * 131)
    [(_, found)] = compared(spoiled(expected, where).reshape(70, 131), expected.reshape(70, 131))
    assert found == message


def test_many_stray_rows_are_no_tiles():
    expected = normal(64, 40)
    assert causes(compared(spoiled(expected, [1, 6, 20, 23, 41, 50]), expected)) == ["unknown"]


def test_errors_at_both_ends_of_the_range_are_no_race():
    expected = np.exp(normal(64, 300))
    actual = spoiled(expected, np.abs(np.log(expected)) > 2.3)
    assert causes(compared(actual, expected)) == ["unknown"]


def test_an_error_in_just_the_largest_value_is_no_race():
    expected = normal(70)
    actual = np.where(np.abs(expected) == np.abs(expected).max(), 0.9 * expected, expected)
    assert causes(compared(actual, expected)) == ["unknown"]


def test_a_wrong_leading_dimension_is_named():
    expected = normal(20, 45)
    padded = np.pad(expected, ((0, 0), (0, 3))).ravel()[: expected.size].reshape(expected.shape)
    assert compared(padded, expected) == [
        ("shifted", "The wrong elements hold the reference with its rows written 48 elements apart, not 45.")
    ]
    [(_, message)] = compared(expected.ravel()[np.arange(20)[:, None] * 44 + np.arange(45)], expected)
    assert message.endswith("with its rows read 44 elements apart, not 45.")


def test_only_a_round_factor_is_read_from_a_constant():
    expected = np.full(200, 0.7, np.float32)
    assert causes(compared(expected / 2, expected)) == ["scaled"]
    assert causes(compared(expected + np.float32(0.1234), expected)) == ["unknown"]


def test_an_output_of_zeros_matches_no_formula():
    x = np.full((8, 100), 0.5, np.float32)
    assert causes(verified("rms_norm", {"x": x}, 0 * x)) == ["zeros"]


@pytest.mark.parametrize("seed", range(4))
def test_a_narrow_total_of_exact_terms_is_low_precision(seed):
    x, logits = normal(70, 515, seed=seed, dtype=BFLOAT16), normal(37, 45, seed=seed, dtype=BFLOAT16)
    wide, weights = x.astype(np.float32), logits.astype(np.float32)
    weights = np.exp(weights - weights.max(1, keepdims=True))
    for op, given, actual in (
        ("rms_norm", x, wide / np.sqrt(narrow_total(wide**2) / 515 + 1e-6)),
        ("softmax", logits, weights / narrow_total(weights)),
    ):
        assert causes(verified(op, {"x": given}, actual, BFLOAT16)) == ["low_precision"]


def test_a_function_computed_wholly_in_a_narrow_format_is_no_other_formula():
    x = np.random.default_rng(0).random(3000, np.float32)
    [(cause, message)] = verified("exp", {"x": x}, in_bfloat16(np.exp(in_bfloat16(x))))
    assert cause == "low_precision"
    assert "the output matches inputs and results rounded to bfloat16." in message


def test_an_eps_that_moves_the_output_by_less_than_a_step_is_found():
    x, weight = (0.02 * normal(60, 515)).astype(BFLOAT16), (1 + normal(515) / 5).astype(BFLOAT16)
    wide = x.astype(np.float32)
    actual = wide / np.sqrt((wide**2).mean(1, keepdims=True)) * weight.astype(np.float32)
    assert verified("rms_norm", {"x": x, "weight": weight}, actual, BFLOAT16) == [
        ("formula", "The output matches eps = 0.")
    ]


@pytest.mark.parametrize("seed", range(4))
def test_one_error_among_ordinary_noise_is_no_narrow_format(seed):
    x = normal(70, 777, seed=seed)
    actual = x.cumsum(1)[:, -1].copy()
    actual[np.abs(actual).argmax()] *= 0.95
    assert causes(verified("sum", {"x": x}, actual)) == ["unknown"]


def test_a_bfloat16_output_is_not_put_down_to_a_float16_accumulator():
    x = normal(64, 515, dtype=BFLOAT16)
    wide = x.astype(np.float32)
    actual = wide / np.sqrt((wide**2).mean(1, keepdims=True)) * (1 + 0.004 * normal(64, 515, seed=1))
    assert " float16" not in verified("rms_norm", {"x": x}, actual, BFLOAT16)[0][1]


@pytest.mark.parametrize("op", ["softmax", "log"])
@pytest.mark.parametrize("rule", ["auto"])
def test_no_message_holds_a_number_that_is_not_finite(op, rule):
    x = normal(8, 2, 16)
    for given in (x, 0 * x, np.where(x > 1, np.inf, x), np.where(x > -1, np.nan, x), 1e30 * x):
        inputs = {"matmul": {"a": given, "b": x[0].T}, "glu": {"a": given, "b": x}}.get(op, {"x": given})
        inputs |= {"positions": np.arange(8)} if op == "rope" else {}
        with np.errstate(all="ignore"):
            right = reference(op, inputs).astype(np.float32)
            outputs = [np.full_like(right, value) for value in (0, 3, np.nan, np.inf)] + [
                np.clip(right, -1, 1)
            ]
        for actual in outputs:
            report = ulpwatch.verify(op, inputs, actual, checks=[{"rule": rule}])
            for found in report.findings:
                assert not re.search(r"\b(nan|inf)\b", found.message)
                assert found.cause in (
                    "zeros",
                    "nonfinite",
                    "saturated",
                    "offset",
                    "unknown",
                    "tile",
                    "sparse",
                ), found


def test_terms_that_are_read_from_constant_data_come_with_that_doubt():
    ones = np.ones((8, 100), np.float32)
    [(cause, message)] = verified("matmul", {"a": ones, "b": ones.T}, np.full((8, 8), 96))
    assert (cause, message.endswith("on constant data other faults give the same.")) == ("missing_term", True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("order", [[4, 3], [127, 126, 125, 124, 123, 122, 121, 120], [9, 10, 11, 8]])
def test_terms_in_the_wrong_order_were_not_read_past_the_end(order, dtype):
    a, b = normal(40, 128, dtype=dtype), normal(128, 56, seed=1, dtype=dtype)
    swizzled = b.astype(np.float32)
    swizzled[sorted(order)] = swizzled[order]
    causes = [
        cause for cause, _ in verified("matmul", {"a": a, "b": b}, a.astype(np.float32) @ swizzled, dtype)
    ]
    assert "extra_term" not in causes

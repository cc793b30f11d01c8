import numpy as np
import pytest

import ulpwatch
from tests.unit.diagnose.samples import BFLOAT16, causes, compared, normal, spoiled

EXACT = [{"rule": "exact"}]


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        (lambda x: x * 1.25, "scaled", "The output is the reference times 1.25."),
        (lambda x: -x, "scaled", "times -1."),
        (lambda x: x - 0.5, "offset", "The output is the reference minus 0.5."),
        (lambda x: np.clip(x, -2, 2), "saturated", "clamped at -2 and 2,"),
        (lambda x: x.T.reshape(x.shape), "transposed", "axes 0 and 1 swapped, of sizes 32 and 48"),
        (lambda x: x.reshape(2, 16, 3, 16).swapaxes(1, 3).reshape(x.shape), "transposed", "16 x 16 tile"),
        (lambda x: np.roll(x, 1, 1), "shifted", "from 1 place earlier along axis 1"),
        (lambda x: np.roll(x, -3, 0), "shifted", "from 3 places later along axis 0"),
        (lambda x: x[:, ::-1], "shifted", "in reverse along axis 1"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("check", [{"rule": "allclose"}, {"rule": "ggml_nmse"}])
def test_a_function_of_the_reference_is_recognised(fault, cause, words, dtype, check):
    expected = normal(32, 48, dtype=np.float64)
    [(found, message)] = compared(fault(expected).astype(dtype), expected, [check])
    assert found == cause
    assert words in message or (dtype == BFLOAT16 and cause == "scaled" and "times 1.2" in message)


def test_lost_subnormals_are_not_just_zeros():
    expected = normal(500, dtype=np.float64) * 1e-4
    actual = np.where(np.abs(expected) < 2**-14, 0, expected).astype(np.float16)
    assert compared(actual, expected, EXACT) == [
        ("flush_to_zero", "Results below 6.1e-5, the smallest normal float16, are flushed to zero.")
    ]


def test_truncation_is_told_from_a_factor_of_the_same_size():
    expected = normal(40, 50)
    truncated = (expected.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
    [(cause, message)] = compared(truncated, expected, EXACT)
    assert (cause, "to bfloat16 toward zero" in message) == ("rounding", True)
    assert causes(compared((expected * 0.997).astype(BFLOAT16), expected, EXACT)) == ["scaled"]


def test_an_output_that_went_through_a_narrower_format():
    expected = normal(40, 50)
    assert compared(expected.astype(np.float16).astype(np.float32), expected) == [
        ("low_precision", "The output matches the reference rounded to float16.")
    ]


def test_a_reflection_that_repeats_the_edge_needs_no_op():
    x, widths = normal(9, 20), ((0, 0), (3, 2))
    assert causes(compared(np.pad(x, widths, "symmetric"), np.pad(x, widths, "reflect"))) == ["shifted"]


def test_complex_tensors_have_places_and_moves():
    expected = normal(33, 47) + 1j * normal(33, 47, seed=1)
    assert causes(compared(spoiled(expected, np.s_[:, 32:]), expected)) == ["tail"]
    assert causes(compared(np.roll(expected, 2, 1), expected)) == ["shifted"]


def test_a_pass_has_no_finding():
    assert ulpwatch.compare(normal(5), normal(5)).to_dict()["findings"] == []


def test_masked_bits_are_rounding_even_among_subnormals():
    expected = normal(40, 50) * np.float32(1e-4)
    masked = (expected.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float16)
    assert compared(masked, expected, EXACT) == [
        ("rounding", "The output's fraction is cut to 10 bits toward zero, not rounded to nearest.")
    ]

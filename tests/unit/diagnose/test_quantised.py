"""The causes for scaled_matmul, for quantize, and for two tensors of 4 bits."""

import numpy as np
import pytest

import ulpwatch
from tests.unit.ops.quantised import (
    MX,
    W4,
    bf16,
    e2m1,
    e4m3,
    e8m0,
    f32,
    int4,
    mx_inputs,
    mx_kernel,
    packed,
    quantise,
    swizzled,
    uint4,
    w4_inputs,
    w4_kernel,
)


def swapped(values, axis):
    return values.take(np.arange(values.shape[axis]) ^ 1, axis)


def wrong_axis(values):
    """Packed down the columns, and read as if packed along the rows."""
    data = packed(values, 0).reshape(len(values), -1)
    return np.stack([data & 15, data >> 4], -1).reshape(values.shape).view(values.dtype)


def unmasked(values):
    data = packed(values, 0)
    return np.stack([data, data >> 4], 1).reshape(values.shape)


def first_finding(report):
    result = report.to_dict()
    failed = next(part for part in (*result["parts"].values(), result) if part["status"] == "failed")
    return failed["findings"][0]["cause"], failed["findings"][0]["message"]


def plus(values, number):
    return values.astype(f32) + number


MX_FAULTS = [
    ("packing", "a or b read with the two nibbles", lambda x: {"b": swapped(x["b"], 0)}),
    ("packing", "nibbles of each byte swapped, along N", lambda x: {"b": swapped(x["b"], 1)}),
    ("packing", "packed along K but unpacked along N", lambda x: {"b": wrong_axis(x["b"])}),
    ("scale", "a_scale shifted by one block along K", lambda x: {"a_scale": np.roll(x["a_scale"], 1, 1)}),
    ("scale", "b_scale transposed", lambda x: {"b_scale": x["b_scale"].T.reshape(x["b_scale"].shape)}),
    ("scale", "b_scale left out", lambda x: {"b_scale": np.ones(x["b_scale"].shape)}),
    ("scale", "a_scale and b_scale left out", lambda x: {k: np.ones(x[k].shape) for k in x if "scale" in k}),
    ("scale", "every 64 elements along K, not every 32", lambda x: {"a_scale": x["a_scale"].repeat(2, 1)}),
    (
        "packing",
        "b read with the low nibble of each byte used for both",
        lambda x: {"b": x["b"][::2].repeat(2, 0)},
    ),
    ("scale", "b_scale shifted by two blocks along K", lambda x: {"b_scale": np.roll(x["b_scale"], 2, 0)}),
    (
        "scale",
        "a and b with a scale for every 64",
        lambda x: {"a_scale": x["a_scale"].repeat(2, 1), "b_scale": x["b_scale"].repeat(2, 0)},
    ),
    ("missing_term", "without the last 32 of", lambda x: {"a": x["a"][:, :-32], "b": x["b"][:-32]}),
]
W4_FAULTS = [
    (
        "packing",
        "b read with the two nibbles of each byte swapped, along K",
        lambda x: {"b": swapped(x["b"], 0)},
    ),
    ("zero_point", "b_zero left out", lambda x: {"b_zero": np.zeros(x["b_zero"].shape)}),
    ("zero_point", "b_zero too small by one", lambda x: {"b_zero": plus(x["b_zero"], -1)}),
    ("zero_point", "b_zero too large by 8", lambda x: {"b_zero": plus(x["b_zero"], 8)}),
    ("zero_point", "b_zero taken to be 3 everywhere", lambda x: {"b_zero": np.full(x["b_zero"].shape, 3)}),
    ("packing", "left unmasked, along K", lambda x: {"b": unmasked(x["b"])}),
    ("scale", "b_scale spread over blocks twice as long", lambda x: {"b_scale": x["b_scale"].repeat(2, 0)}),
    ("zero_point", "b read as signed", lambda x: {"b": x["b"].view(int4)}),
    ("zero_point", "b_zero read with the two nibbles", lambda x: {"b_zero": swapped(x["b_zero"], 1)}),
    (
        "scale",
        "b_scale and b_zero shifted",
        lambda x: {k: np.roll(x[k], 1, 0) for k in ("b_scale", "b_zero")},
    ),
]


@pytest.mark.parametrize(("cause", "words", "fault"), MX_FAULTS)
def test_mx_products(cause, words, fault):
    x = mx_inputs(np.random.default_rng(0), m=8, n=16)
    found = first_finding(ulpwatch.verify("scaled_matmul", x, mx_kernel(**x | fault(x)).astype(bf16), MX))
    assert found[0] == cause
    assert words in found[1]


@pytest.mark.parametrize(("cause", "words", "fault"), W4_FAULTS)
def test_integer_weights(cause, words, fault):
    x = w4_inputs(np.random.default_rng(0), m=4, n=16)
    found = first_finding(ulpwatch.verify("scaled_matmul", x, w4_kernel(**x | fault(x)), W4))
    assert found[0] == cause
    assert words in found[1]


def test_a_block_size_taken_from_the_number_of_blocks():
    x = w4_inputs(np.random.default_rng(0), m=4, k=300, n=16)
    scale, zero = (x[name].astype(f32).repeat(100, 0) for name in ("b_scale", "b_zero"))
    out = (x["a"].astype(f32) @ ((x["b"].astype(f32) - zero) * scale)).astype(x["a"].dtype)
    assert "every 100 elements along K" in first_finding(ulpwatch.verify("scaled_matmul", x, out, W4))[1]


def test_swizzled_scales_read_as_plain_in_a_sample():
    x = mx_inputs(np.random.default_rng(0), m=128, k=128, n=8)
    memory = swizzled(x["a_scale"])
    out, params = mx_kernel(**x | {"a_scale": memory.reshape(128, 4)}), MX | {"a_scale_layout": "swizzled"}
    report = ulpwatch.verify("scaled_matmul", x | {"a_scale": memory}, out, params, elements_to_validate=200)
    assert "without being unswizzled" in first_finding(report)[1]


def test_row_scales_applied_to_the_columns():
    rng = np.random.default_rng(0)
    x = {name: rng.standard_normal((16, 16)).astype(e4m3) for name in "ab"} | {"a_scale": rng.random(16, f32)}
    out = x["a"].astype(f32) @ x["b"].astype(f32) * x["a_scale"]
    assert "a_scale transposed" in first_finding(ulpwatch.verify("scaled_matmul", x, out))[1]


def test_an_operand_dequantised_to_16_bits_is_not_taken_for_a_narrow_accumulator():
    rng = np.random.default_rng(0)
    x = {name: rng.standard_normal((32, 32)).astype(e4m3) for name in "ab"} | {"a_scale": rng.random(32, f32)}
    out = (x["a"].astype(f32) * x["a_scale"][:, None]).astype(bf16).astype(f32) @ x["b"].astype(f32)
    message = first_finding(ulpwatch.verify("scaled_matmul", x, out))[1]
    assert "the dequantised a rounded to bfloat16" in message
    assert "accumulator" not in message


def test_one_wrong_scale_gets_only_a_location():
    x = mx_inputs(np.random.default_rng(0))
    scale = x["b_scale"].astype(f32)
    scale[3, 5] *= 2
    report = ulpwatch.verify("scaled_matmul", x, mx_kernel(**x | {"b_scale": scale}), MX)
    assert first_finding(report)[0] == "tile"


@pytest.mark.parametrize("dtype", [e2m1, int4, uint4])
def test_two_tensors_of_four_bits(dtype):
    expected = np.random.default_rng(0).integers(0, 16, (16, 32), np.uint8).view(dtype)
    assert (
        "nibbles of each byte swapped" in first_finding(ulpwatch.compare(swapped(expected, 1), expected))[1]
    )
    assert "wrong axis" in first_finding(ulpwatch.compare(wrong_axis(expected), expected))[1]
    assert first_finding(ulpwatch.compare(expected[::-1], expected))[0] != "packing"


MXFP4 = {"dtype": e2m1, "recipe": "floor", "scale_dtype": e8m0}
QUANTISER_FAULTS = [
    ("rounding", "truncated toward zero", MXFP4 | {"rounding": np.trunc}, {}),
    ("rounding", "truncated toward zero", {"dtype": uint4, "recipe": "minmax", "rounding": np.trunc}, {}),
    ("rounding", "rounded down", {"dtype": np.int8, "rounding": np.floor}, {}),
    ("scale", "scale is 2 times", MXFP4 | {"scales": lambda s: 2 * s}, {}),
    ("scale", "qmax = 128, not 127", {"dtype": np.int8, "scales": lambda s: s * f32(127 / 128)}, {}),
    ("scale", "min_scale = 0.005", {"dtype": e4m3, "scales": lambda s: np.maximum(s, f32(0.005))}, {}),
    ("scale", "added, which min_scale = 0.003", {"dtype": e4m3, "scales": lambda s: s + f32(0.003)}, {}),
    ("scale", "min_scale = 0.5", {"dtype": e4m3, "scales": lambda s: np.maximum(s, f32(0.5))}, {}),
    ("zeros", "hold zero", {"dtype": e4m3}, {"scale": lambda s: s * (np.arange(16) < 15)[:, None]}),
    ("zero_point", "too large by 3", {"dtype": np.uint8, "recipe": "minmax"}, {"zero": lambda z: z + 3}),
    (
        "zero_point",
        "same zero point, 7",
        {"dtype": np.uint8, "recipe": "minmax"},
        {"zero": lambda z: 0 * z + 7},
    ),
    (
        "zero_point",
        "too small by 2",
        {"dtype": uint4, "recipe": "minmax"},
        {"out": lambda x: plus(x, -2).clip(0).astype(uint4)},
    ),
    ("scale", "match the scale shifted", MXFP4 | {"used": lambda s: np.roll(s, 1, 1)}, {}),
    ("scale", "blocks of 64 elements", {"dtype": e4m3, "block": 64}, {"scale": lambda s: s.repeat(2, 1)}),
    ("scale", "transposed", MXFP4, {"scale": lambda s: s.T.reshape(s.shape)}),
    ("scale", "inverted", {"dtype": e4m3}, {"scale": lambda s: 1 / s}),
    ("packing", "nibbles of each byte swapped", MXFP4, {"out": lambda x: swapped(x, 1)}),
    ("packing", "wrong axis", {"dtype": int4}, {"out": wrong_axis}),
    ("zero_point", "too small by one", {"dtype": np.uint8, "recipe": "minmax"}, {"zero": lambda z: z - 1}),
]


@pytest.mark.parametrize(("cause", "words", "options", "changes"), QUANTISER_FAULTS)
def test_quantisers(cause, words, options, changes):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((16, 128)) * rng.uniform(0.5, 4, (16, 4)).repeat(32, 1)).astype(bf16)
    outputs = quantise(x, **options)
    outputs |= {name: change(outputs[name]) for name, change in changes.items()}
    found = first_finding(ulpwatch.verify("quantize", {"x": x}, outputs, {"block": [1, 32]}))
    assert found[0] == cause
    assert words in found[1]

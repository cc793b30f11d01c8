"""quantize accepts each right answer, and nothing beside them."""

import numpy as np
import pytest

import ulpwatch
from tests.unit.ops.quantised import (
    bf16,
    e2m1,
    e4m3,
    e8m0,
    f16,
    f32,
    int4,
    packed,
    quantise,
    swizzled,
    uint4,
)
from ulpwatch import InputError
from ulpwatch.execution.check import without_diagnosis

BLOCK = {"block": [1, 32]}
FORMATS = [
    {"dtype": e2m1, "recipe": "floor", "scale_dtype": e8m0},
    {"dtype": e4m3},
    {"dtype": np.int8, "scale_dtype": bf16},
    {"dtype": int4},
    {"dtype": uint4, "recipe": "minmax", "scale_dtype": bf16},
]


@pytest.fixture
def x():
    values = np.random.default_rng(0).standard_normal((12, 80)).astype(f32)
    values[0, :32] = 0
    with without_diagnosis():
        yield values


def passes(x, outputs, params=BLOCK, **inputs):
    return ulpwatch.verify("quantize", {"x": x, **inputs}, outputs, params).passed


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("dtype", [f32, bf16])
def test_a_correct_kernel_passes_and_small_faults_fail(x, options, dtype):
    x = x.astype(dtype)
    right = quantise(x, **options)
    assert passes(x, right)
    assert not passes(x, quantise(x, **options, rounding=np.trunc))
    one_doubled = 1 + (np.arange(36).reshape(12, 3) == 7)
    assert not passes(x, quantise(x, **options, scales=lambda scale: scale * one_doubled))
    one_flipped = right["out"].copy()
    one_flipped.view(np.uint8)[5, 70] ^= 2
    assert not passes(x, right | {"out": one_flipped})


@pytest.mark.parametrize(
    ("values", "passed"), [([2, 3], True), ([3, 3], True), ([2, 2], False), ([4, 3], False)]
)
def test_only_a_tie_may_go_either_way(values, passed):
    assert passes(f32([127, 2.5, 2.5001]), (np.int8([127, *values]), f32(1)), {}) == passed


def test_a_float4_value_below_a_power_of_two_is_no_tie():
    assert not passes(f32([6, 2]), (np.array([6, 1.5], e2m1), f32(1)), {})


@pytest.mark.parametrize(("scale_dtype", "passed"), [(f16, True), (bf16, True), (e4m3, False)])
def test_only_a_16_bit_scale_may_be_stored_narrower_than_it_was_used(x, scale_dtype, passed):
    wide = quantise(x[1:], int4)
    assert passes(x[1:], wide | {"scale": wide["scale"].astype(scale_dtype)}) == passed


@pytest.mark.parametrize(
    ("scale", "value", "passed"),
    [(0, 0, True), (1, 0, True), (1, 1, False), (np.nan, 0, False), (0, np.nan, False), (np.inf, 0, False)],
)
def test_a_block_of_zeros_takes_any_scale_that_gives_zeros(scale, value, passed):
    assert passes(np.zeros(4, f32), (np.full(4, value, e4m3), f32(scale)), {}) == passed


def test_a_given_scale_saturates():
    x, scale = f32([1000, -1000, 3]), f32(2)
    assert passes(x, np.array([448, -448, 1.5], e4m3), {}, tensor_scale=scale)
    assert not passes(x, np.array([np.nan, -448, 1.5], e4m3), {}, tensor_scale=scale)
    assert [passes(x, np.int8([127, low, 2]), {}, tensor_scale=scale) for low in (-128, -127, -126)] == [
        1,
        1,
        0,
    ]


def test_an_epsilon_is_accepted_only_while_it_is_negligible(x):
    def floored(x):
        return quantise(x, e4m3, scales=lambda scale: np.maximum(scale, f32(1e-6)))

    x[3] *= 1e-6
    assert passes(x, floored(x))
    assert not passes(x / 1e4, floored(x / 1e4))
    assert passes(x / 1e4, floored(x / 1e4), BLOCK | {"min_scale": 1e-6})


@pytest.mark.parametrize("options", [*FORMATS[1:], {"dtype": np.uint8, "recipe": "minmax"}])
@pytest.mark.parametrize("epsilon", [1e-8, 1e-6, 1e-3])
def test_an_added_epsilon_is_accepted_if_negligible_or_declared(x, options, epsilon):
    outputs = quantise(x, **options, scales=lambda scale: scale + f32(epsilon))
    assert passes(x, outputs) == (epsilon < 1e-3)
    assert passes(x, outputs, BLOCK | {"min_scale": epsilon})


@pytest.mark.parametrize("dtype", [f32, f16, bf16])
def test_an_epsilon_may_be_added_to_the_range(x, dtype):
    x = (x[1:] / 50).astype(dtype)
    scale = (np.abs(x).max(-1, keepdims=True) + dtype(1e-4)) / dtype(127)
    assert passes(x, (np.rint((x / scale).astype(f32)).clip(-127, 127).astype(np.int8), scale), {})


def test_every_block_must_have_the_same_epsilon(x):
    for added in (np.arange(36) == 7, np.arange(36) != 7, np.arange(36) % 2):
        outputs = quantise(x, np.int8, scales=lambda s, added=added: s + f32(1e-6 * added.reshape(12, 3)))
        assert not passes(x, outputs)


@pytest.mark.parametrize("way", [np.maximum, np.add])
@pytest.mark.parametrize(("epsilon", "passed"), [(1e-6, False), (1e-12, True)])
def test_only_the_smallest_epsilons_may_wipe_out_a_block(x, way, epsilon, passed):
    x[3] *= 1e-15
    assert passes(x, quantise(x, np.int8, scales=lambda scale: way(scale, f32(epsilon)))) == passed


@pytest.mark.parametrize(("dtype", "least"), [(f32, 2.0**-17), (f16, 2.0**-14)])
@pytest.mark.parametrize("scale_dtype", [e8m0, f32])
def test_a_clamped_exponent_must_be_declared(x, dtype, least, scale_dtype):
    x[3] *= 1e-4
    x, params = x.astype(dtype), BLOCK | {"recipe": "floor"}
    outputs = quantise(x, e4m3, 32, "floor", scale_dtype, lambda scale: np.maximum(scale, least))
    assert not passes(x, outputs, params)
    assert passes(x, outputs, params | {"min_scale": least})


def test_a_range_without_zero_needs_a_zero_point_beyond_the_dtype():
    x, scale = f32([10, 17, 25]), f32(1)
    assert passes(x, (np.array([0, 7, 15], uint4), scale, np.int32(-10)), {})
    assert not passes(x, (np.array([10, 15, 15], uint4), scale, np.int32(0)), {})


def test_packed_values_and_swizzled_scales(x):
    x = x[:, :75]
    right = quantise(x, **FORMATS[0])
    params = BLOCK | {"out_dtype": "float4_e2m1fn", "scale_layout": "swizzled"}
    for word in (np.uint8, np.int32):
        assert passes(x, (packed(right["out"], 1, word), swizzled(right["scale"])), params)
    assert not passes(x, (packed(right["out"], 1, order=(1, 0)), swizzled(right["scale"])), params)


def test_one_scale_for_a_batch_and_square_blocks(x):
    scale = np.abs(x).max() / 448
    assert passes(
        x.reshape(3, 4, 80), ((x / scale).astype(e4m3).reshape(3, 4, 80), scale), {"block": [-1, -1]}
    )
    scales = np.abs(x).reshape(3, 4, 20, 4).max((1, 3))[:, 8:] / 448
    out = (x[:, 32:] / scales.repeat(4, 0).repeat(4, 1)).astype(e4m3)
    assert passes(x[:, 32:], (out, scales), {"block": [4, 4]})


def test_blocks_with_a_nan_are_not_judged_and_the_report_says_so(x):
    right = quantise(x, e4m3)
    x[2, 3] = np.nan
    report = ulpwatch.verify("quantize", {"x": x}, right, BLOCK)
    assert report.passed
    assert "1 of 36 blocks" in report.summary()
    with pytest.raises(InputError, match="nothing to judge"):
        passes(x, (right["out"], f32(1)), {"block": [-1, -1]})


def test_nvfp4_as_a_tuple(x):
    x = x[1:]
    tensor_scale = np.abs(x).max() / f32(6 * 448)
    out, scale = quantise(x / tensor_scale, e2m1, scale_dtype=e4m3).values()
    assert passes(x, (out, scale, tensor_scale))
    assert not passes(x, (out, scale, f32(0)))
    x[0, 0] = np.inf
    with pytest.raises(InputError, match="every block depends on tensor_scale"):
        passes(x, (out, scale, f32(0)))


@pytest.mark.parametrize("tensor_scale", [0, -1, np.nan, np.inf])
def test_a_given_tensor_scale_must_be_usable(x, tensor_scale):
    with pytest.raises(InputError, match="positive, finite"):
        passes(x, np.full(x.shape, 3, e4m3), {}, tensor_scale=f32(tensor_scale))


def test_no_pass_rests_on_blocks_that_accept_anything(x):
    anything = np.full(x.shape, 3, e2m1)
    with pytest.raises(InputError, match="35 of 36 blocks are beyond the reach of their scale"):
        passes(x / 1e6, (anything, np.zeros((12, 3), e4m3)))
    with pytest.raises(InputError, match="nothing to judge"):
        passes(x * np.nan, anything, {}, tensor_scale=f32(1))
    assert not passes(x, (anything, np.zeros((12, 3), e4m3)))


@pytest.mark.parametrize(
    ("changed", "params", "message"),
    [
        ({}, {"block": [32, 1]}, r"That fits block = \[1, 32\]"),
        ({"scale": None}, BLOCK, "needs the output 'scale'"),
        ({}, {}, r"scale has shape \[12, 1\], not \[12, 3\]"),
        ({"out": np.zeros((12, 40), np.uint8)}, BLOCK, "give out_dtype"),
        ({"out": np.zeros((6, 80), np.uint8)}, BLOCK | {"out_dtype": "int4"}, "packed along axis -1"),
        ({"out": np.zeros((12, 80), f32)}, BLOCK, "not float32"),
        ({"scale": np.zeros((12, 3), np.uint8)}, BLOCK, "scale_dtype"),
        ({}, BLOCK | {"recipe": "minmax"}, "needs the output 'zero'"),
        ({"zero": np.zeros((12, 3))}, BLOCK, "needs integer values"),
    ],
)
def test_bad_input_is_refused(x, changed, params, message):
    outputs = {name: values for name, values in (quantise(x, e4m3) | changed).items() if values is not None}
    with pytest.raises(InputError, match=message):
        passes(x, outputs, params)

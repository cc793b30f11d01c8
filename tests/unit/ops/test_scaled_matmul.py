"""scaled_matmul passes correct kernels however their operands are stored, and fails slightly wrong ones."""

import ml_dtypes
import numpy as np
import pytest

import ulpwatch
from tests.kernels import plans
from tests.unit.ops.quantised import (
    MX,
    W4,
    bf16,
    e2m1,
    e4m3,
    f16,
    f32,
    mx_inputs,
    mx_kernel,
    packed,
    spread,
    swizzled,
    uint4,
    w4_inputs,
    w4_kernel,
)
from ulpwatch import InputError
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.execution.inputs import make_tensors


@pytest.fixture
def rng():
    with without_diagnosis():
        yield np.random.default_rng(0)


def status(inputs, out, params=None, **options):
    return ulpwatch.verify("scaled_matmul", inputs, out, params, **options).status


def test_the_formula():
    inputs = {"a": [[1, 2, 3]], "b": [[4], [5], [6]], "a_zero": 1, "b_zero": [[2], [3]]}
    inputs |= {"a_scale": 0.5, "b_scale": [[2.0], [10.0]], "bias": [7.0]}
    params = {"b_block": [2, 1], "alpha": 2}
    assert (
        status(inputs, [[2 * (0.5 * 3 * 2 + 1 * 3 * 10) + 7.0]], params, checks=[{"rule": "exact"}])
        == "passed"
    )


@pytest.mark.parametrize("element", [e2m1, ml_dtypes.float6_e3m2fn, e4m3])
@pytest.mark.parametrize("sample", [-1, 300])
def test_mx_with_a_partial_block(rng, element, sample):
    x = mx_inputs(rng, k=200, a=element)
    assert status(x, mx_kernel(**x).astype(bf16), MX, elements_to_validate=sample) == "passed"
    short = mx_kernel(**x | {"a": x["a"][:, :192], "b": x["b"][:192]})
    assert status(x, short.astype(bf16), MX, elements_to_validate=sample) == "failed"


@pytest.mark.parametrize("sample", [-1, 300])
def test_packed_operands_and_swizzled_bytes(rng, sample):
    x = mx_inputs(rng, m=130, k=161, a=e4m3)
    stored = x | {"b": packed(x["b"], 0, order=(1, 0))}
    stored |= {"a_scale": swizzled(x["a_scale"]).view(np.uint8), "b_scale": swizzled(x["b_scale"].T)}
    params = MX | {"b_dtype": "float4_e2m1fn", "b_packing": "high_first", "scale_dtype": "float8_e8m0fnu"}
    params |= {"a_scale_layout": "swizzled", "b_scale_layout": "swizzled"}
    assert status(stored, mx_kernel(**x), params, elements_to_validate=sample) == "passed"
    low_first = params | {"b_packing": "low_first"}
    assert status(stored, mx_kernel(**x), low_first, elements_to_validate=sample) == "failed"


@pytest.mark.parametrize("packing", ["gptq", "gptq_v2", "awq"])
def test_checkpoint_packings(rng, packing):
    x, order = w4_inputs(rng), (0, 2, 4, 6, 1, 3, 5, 7) if packing == "awq" else None
    zero = (x["b_zero"].astype(int) - (packing == "gptq")).astype(uint4)
    stored = x | {"b": packed(x["b"], int(packing == "awq"), np.int32, order)}
    stored["b_zero"] = packed(zero, 1, np.int32, order)
    assert status(stored, w4_kernel(**x), {"b_packing": packing}) == "passed"


@pytest.mark.parametrize("way", ["marlin", "fma", "stepwise", "afterwards"])
@pytest.mark.parametrize(("half", "mean"), [(f16, 0), (bf16, 0), (bf16, 4)])
def test_w4a16_passes_but_not_with_one_wrong_scale_or_zero(rng, way, half, mean):
    x = w4_inputs(rng, k=2048, half=half, mean=mean)
    assert status(x, w4_kernel(**x, way=way), W4) == "passed"
    scale, zero = x["b_scale"].copy(), x["b_zero"].copy()
    scale[3, 5], zero[3, 5] = 2 * scale[3, 5], int(zero[3, 5]) + 2
    assert status(x, w4_kernel(**x | {"b_scale": scale}, way=way), W4) == "failed"
    assert status(x, w4_kernel(**x | {"b_zero": zero}, way=way), W4) == "failed"


def test_float32_activations_allow_no_16_bit_weights(rng):
    x = w4_inputs(rng)
    weights = (x["b"].astype(f32) - spread(x["b_zero"], (128, 1), (512, 64))).astype(f16)
    out = x["a"].astype(f32) @ (weights * x["b_scale"].repeat(128, 0)).astype(f32)
    assert status(x | {"a": x["a"].astype(f32)}, out, W4) == "failed"
    assert status(x, out, W4) == "passed"


def test_int8_with_the_zero_point_subtracted_in_float32(rng):
    a, b = (
        rng.integers(120, 136, (16, 4096)).astype(np.uint8),
        rng.integers(0, 128, (4096, 24)).astype(np.int8),
    )
    x = {
        "a": a,
        "b": b,
        "a_zero": np.uint8(128),
        "a_scale": rng.random(16, f32),
        "b_scale": rng.random(24, f32),
    }
    sums = (a.astype(int) @ b).astype(f32) - f32(128) * b.sum(0).astype(f32)
    assert status(x, sums * x["a_scale"][:, None] * x["b_scale"]) == "passed"
    assert status(x, (sums - b.sum(0).astype(f32)) * x["a_scale"][:, None] * x["b_scale"]) == "failed"


def test_integer_sums_are_exact(rng):
    x = {name: rng.integers(-128, 128, (64, 64)).astype(np.int8) for name in "ab"} | {"b_zero": np.int8(3)}
    out = x["a"].astype(np.int32) @ (x["b"].astype(np.int32) - 3)
    assert (status(x, out), status(x, out + np.eye(64, dtype=np.int32))) == ("passed", "failed")


@pytest.mark.parametrize("sample", [-1, 200])
def test_batches_of_blockwise_float8_with_inferred_blocks(rng, sample):
    a, b = rng.standard_normal((3, 5, 256)).astype(e4m3), rng.standard_normal((256, 384)).astype(e4m3)
    x = {"a": a, "b": b, "a_scale": rng.random((3, 5, 2), f32), "b_scale": rng.random((2, 3), f32)}
    x["bias"] = rng.standard_normal(384).astype(bf16)
    left, right = spread(x["a_scale"], (1, 128), a.shape), spread(x["b_scale"], (128, 128), b.shape)
    out = ((a.astype(f32) * left) @ (b.astype(f32) * right)).astype(bf16) + x["bias"]
    assert status(x, out, elements_to_validate=sample) == "passed"


def test_verify_kernel(rng):
    assert ulpwatch.verify_kernel(mx_kernel, "scaled_matmul", mx_inputs(rng), MX)


@pytest.mark.parametrize(
    ("changed", "params", "message"),
    [
        ({"b_scale": np.ones((2, 8))}, {}, "does not show which elements of b.*give b_block"),
        ({"b_scale": np.ones((8, 2))}, {"b_block": [128, 1]}, r"need \[2, 8\] scales.*Transpose"),
        ({"b_scale": np.ones((2, 8), np.uint8)}, {"b_block": [128, 1]}, "scale_dtype"),
        ({"b_scale": np.ones(16)}, {"b_block": [128, 1], "b_scale_layout": "swizzled"}, "take 512 elements"),
        ({"b_scale": np.ones(512)}, {"b_scale_layout": "swizzled"}, "give b_block"),
        ({"b_zero": np.ones((3, 8))}, {"b_block": [128, 1]}, "zero points"),
        ({"b": np.ones((100, 8), np.uint8)}, {}, "If b is packed, give b_dtype"),
        ({"b": np.ones((101, 8), np.uint8)}, {"b_dtype": "int4"}, "after unpacking"),
        ({"b": np.ones((200, 4), np.uint8)}, {"b_packing": "awq"}, "into int32"),
        ({}, {"b_dtype": "int4"}, "neither int4 nor integers"),
        ({}, {"b_packing": "high_first"}, "needs integer words"),
        ({}, {"b_block": [0, 1]}, "positive"),
        ({"bias": np.ones(4)}, {}, r"bias: the shape must be \[8\]"),
        ({"a": np.ones(200)}, {}, "takes matrices"),
    ],
)
def test_bad_input_is_refused(changed, params, message):
    with pytest.raises(InputError, match=message):
        status({"a": np.ones((4, 200)), "b": np.ones((200, 8))} | changed, np.ones((4, 8)), params)


def test_generated_words_and_scale_bytes_hold_ordinary_elements():
    inputs = {"a": {"shape": [4, 64]}, "b": {"shape": [8, 16], "dtype": "int32"}}
    inputs["b_scale"] = {"shape": [2, 16], "dtype": "uint8"}
    params = {"b_dtype": "uint4", "scale_dtype": "float8_e8m0fnu"}
    actual = {"values": [[0] * 16] * 4}
    [plan] = plans({"name": "x", "op": "scaled_matmul", "inputs": inputs, "params": params, "actual": actual})
    made = make_tensors(plan, None)
    assert set(made["b"].ravel() >> 28 & 15) == set(range(16))
    assert 120 < made["b_scale"].min() < made["b_scale"].max() < 134


def test_a_coarse_unit_is_taken_to_promote_at_each_scale(rng):
    x = {"a": rng.random((8, 4096)).astype(e4m3), "b": rng.random((4096, 8)).astype(e4m3)}
    low = 0.98 * x["a"].astype(f32) @ x["b"].astype(f32)
    assert status(x | {"a_scale": np.ones((8, 1))}, low, precision={"hardware": "h100"}) == "passed"
    assert status(x | {"a_scale": np.ones((8, 32))}, low, precision={"hardware": "h100"}) == "failed"


def test_blocks_may_be_numpy_integers_and_a_flipped_one_is_pointed_out():
    x = mx_inputs(np.random.default_rng(0))
    ulpwatch.assert_op("scaled_matmul", x, mx_kernel(**x), MX | {"a_block": [1, np.int64(32)]})
    with pytest.raises(InputError, match=r"They fit b_block = \[32, 1\]"):
        ulpwatch.verify("scaled_matmul", x, mx_kernel(**x), MX | {"b_block": [1, 32]})

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import ulpwatch
from ulpwatch.tensors.rounding import round_to


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def sequential_product(a, b, accumulator=np.float32):
    return np.cumsum((a[:, None, :] * b.T).astype(accumulator), axis=-1, dtype=accumulator)[..., -1].astype(
        a.dtype
    )


def test_a_correct_long_sum_passes_where_a_fixed_tolerance_rejects_it():
    inputs = {"a": normal(16, 8192), "b": normal(8192, 16)}
    output = sequential_product(**inputs)
    assert ulpwatch.verify("matmul", inputs, output).passed
    assert not ulpwatch.verify("matmul", inputs, output, checks=[{"rule": "allclose"}]).passed


def test_a_half_precision_accumulator_passes_only_if_declared():
    inputs = {"a": normal(16, 512, dtype=np.float16), "b": normal(512, 16, dtype=np.float16)}
    output = sequential_product(**inputs, accumulator=np.float16)
    assert not ulpwatch.verify("matmul", inputs, output).passed
    assert ulpwatch.verify("matmul", inputs, output, precision={"accumulate": "float16"}).passed


def test_tf32_operands_pass_only_if_declared():
    inputs = {"a": normal(16, 64), "b": normal(64, 16)}
    a, b = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in inputs.values())
    assert not ulpwatch.verify("matmul", inputs, a @ b).passed
    assert ulpwatch.verify("matmul", inputs, a @ b, precision={"inputs": "tf32"}).passed


def test_flushed_subnormals_pass_only_if_declared():
    inputs = {"a": np.float32([1e-40, 1e-20]), "b": np.float32([1e10, 1e-20])}
    assert ulpwatch.verify("mul", inputs, np.zeros(2, np.float32)).to_dict()["checks"][0]["failures"] == 2
    assert ulpwatch.verify("mul", inputs, np.zeros(2, np.float32), precision={"flush_to_zero": True}).passed


def test_a_fast_exp_passes_only_if_declared():
    x = normal(500) * 20
    output = np.exp2(x * np.float32(np.log2(np.e)))
    assert not ulpwatch.verify("exp", {"x": x}, output).passed
    assert ulpwatch.verify("exp", {"x": x}, output, precision={"fast_math": True}).passed


def test_an_rms_norm_may_round_to_16_bits_before_its_weight():
    x, weight = normal(8, 256, dtype=bfloat16), normal(256, dtype=bfloat16)
    wide = x.astype(np.float32)
    normalised = (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + np.float32(1e-6))).astype(bfloat16)
    assert ulpwatch.verify("rms_norm", {"x": x, "weight": weight}, normalised * weight).passed


@pytest.mark.parametrize(
    ("op", "inputs", "params", "output"),
    [
        ("add", {"a": np.float32([1.25]), "b": np.float32([0.5])}, {}, np.float32([1.75])),
        ("pad_reflect_1d", {"x": np.float32([1])}, {"left": 0, "right": 0}, np.float32([1])),
    ],
)
def test_one_step_off_fails_where_the_result_is_exact(op, inputs, params, output):
    assert ulpwatch.verify(op, inputs, output, params).passed
    for direction in (0, 9):
        assert not ulpwatch.verify(op, inputs, np.nextafter(output, np.float32(direction)), params).passed


def test_nan_and_infinity_must_stand_where_the_reference_has_them():
    x = np.float16([np.nan, 100, -np.inf, 1])
    assert ulpwatch.verify("exp", {"x": x}, np.float16([np.nan, np.inf, 0, np.e])).passed
    assert (
        ulpwatch.verify("exp", {"x": x}, np.float16([0, 65504, np.nan, np.inf])).to_dict()["checks"][0][
            "failures"
        ]
        == 4
    )


def test_a_masked_softmax_is_judged():
    x = np.float32([0, -np.inf, 0])
    assert ulpwatch.verify("softmax", {"x": x}, np.float32([0.5, 0, 0.5])).passed
    assert not ulpwatch.verify("softmax", {"x": x}, np.float32([0.4, 0, 0.6])).passed


def test_an_allowance_that_overflows_accepts_nothing_more():
    assert not ulpwatch.verify(
        "sum", {"x": np.array([1e308, -1e308, 1e308, -1e308])}, np.float64(1e300)
    ).passed


def test_a_float8_output_may_saturate():
    inputs = {"a": normal(8, 64) * 100, "b": normal(64, 8)}
    output = round_to(inputs["a"] @ inputs["b"], np.dtype(float8_e4m3fn))
    assert np.abs(output).max() == 448
    assert ulpwatch.verify("matmul", inputs, output).passed


def test_integer_arithmetic_must_be_exact():
    a = np.full((2, 4096), 127, np.int8)
    output = a.astype(np.int32) @ a.T.astype(np.int32)
    assert ulpwatch.verify("matmul", {"a": a, "b": a.T}, output).passed
    assert not ulpwatch.verify("matmul", {"a": a, "b": a.T}, output + 1).passed
    with pytest.raises(ulpwatch.InputError, match=r"2\*\*53"):
        ulpwatch.verify("add", {"a": [2**60], "b": [1]}, [2**60])


def test_complex_products_are_judged():
    a = normal(6, 80).view(np.complex64)
    assert ulpwatch.verify("matmul", {"a": a, "b": a.T}, a @ a.T).passed
    assert not ulpwatch.verify("matmul", {"a": a, "b": a.T}, a @ a.T.conj()).passed


def test_tosa_takes_its_length_and_bound_from_the_op():
    inputs = {"a": normal(40, 64), "b": normal(64, 40)}
    output, a, b = sequential_product(**inputs), *(x.astype(np.float64) for x in inputs.values())
    derived = ulpwatch.verify("matmul", inputs, output, checks=[{"rule": "tosa_dot_2023"}])
    stated = ulpwatch.compare(
        output, a @ b, [{"rule": "tosa_dot_2023", "ks": 64}], bound=np.abs(a) @ np.abs(b)
    )
    assert derived.passed
    assert derived.to_dict() == stated.to_dict()


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
@pytest.mark.parametrize("hidden_in", ["k", "v"])
@pytest.mark.parametrize(
    ("align", "key", "blind"), [("top_left", 5, 4), ("top_left", 2, 2), ("bottom_right", 3, 1)]
)
def test_a_masked_key_may_hold_anything(align, key, blind, hidden_in, garbage):
    """The first `blind` queries do not see the key."""
    rng = np.random.default_rng(0)
    inputs = {
        name: rng.standard_normal((n, 8)).astype(np.float32) for name, n in zip("qkv", (4, 6, 6), strict=True)
    }
    inputs[hidden_in][key] = garbage
    params, seen = {"causal": True, "align": align}, 1 + np.arange(4) + 2 * (align == "bottom_right")
    with np.errstate(invalid="ignore"):
        scores = [
            inputs["k"][:count] @ q / np.float32(8**0.5) for q, count in zip(inputs["q"], seen, strict=True)
        ]
        weights = [np.exp(row - row.max()) for row in scores]
        output = np.stack([row / row.sum() @ inputs["v"][: row.size] for row in weights])
    assert np.isfinite(output).all(-1).tolist() == [row < blind for row in range(4)]
    ulpwatch.assert_op("attention", inputs, output, params)
    output[0] *= 1.001
    assert not ulpwatch.verify("attention", inputs, output, params)


def with_sinks(sinks, score, dtype):
    """The first keys take nearly all the weight, and their values are zero. The others' have an offset."""
    q, k, v = 0.3 * normal(32, 64), 0.3 * normal(128, 64), 100 * np.abs(normal(128, 16))
    q[:, 0], k[:, 0], k[:sinks], v[:sinks] = 8, 0, 0, 0
    k[:sinks, 0] = score
    inputs = {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
    q, k, v = (x.astype(np.float32) for x in inputs.values())
    weights = np.exp(q @ k.T / 8 - score)
    output = weights.astype(dtype).astype(np.float32) @ v / weights.sum(-1, keepdims=True)
    return inputs, output.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(("sinks", "score"), [(1, 17), (4, 17), (1, 40)])
def test_what_an_attention_sink_leaves_is_checked(sinks, score, dtype):
    inputs, output = with_sinks(sinks, score, dtype)
    assert ulpwatch.verify("attention", inputs, output)
    output[:8] *= dtype(1.05)
    assert ulpwatch.verify("attention", inputs, output).failed


def test_zeros_get_no_verdict_where_a_sink_makes_all_other_weights_underflow():
    inputs, output = with_sinks(1, 20, np.float16)
    assert not output.any()
    assert ulpwatch.verify("attention", inputs, output).status == "unchecked"

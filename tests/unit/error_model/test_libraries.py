"""What GPU libraries and instructions do beyond plain rounding, each emulated."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import ulpwatch
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.ops.convolution import Conv2d
from ulpwatch.tensors.dtypes import FORMATS, widen
from ulpwatch.tensors.rounding import spacing

f16, f32 = np.float16, np.float32
POINTS = {2: [0, 1, -1], 4: [0, 1, -1, 2, -2], 6: [0, 1, -1, 2, -2, 0.5, -0.5]}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def said(report):
    return " ".join(finding["message"] for finding in report.to_dict()["findings"])


def tf32(x):
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(f32)


def split_sum(a, b, parts, dtype):
    pairs = zip(np.split(a.astype(f32), parts, 1), np.split(b.astype(f32), parts), strict=True)
    return [(left @ right).astype(dtype) for left, right in pairs]


def winograd(x, weight, tile):
    """F(tile x tile, 3 x 3) by Toom-Cook, with the transformed tiles stored in the inputs' dtype."""
    points, size = np.array(POINTS[tile], float), tile + 2

    def evaluation(terms):
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scale = np.append([np.prod(p - points[points != p]) for p in points], 1)[:, None]
    of_filter, of_output = (evaluation(3) / scale).astype(f32), evaluation(tile).T.astype(f32)
    of_input = (np.linalg.inv(evaluation(size)).T * scale).round(9).astype(f32)
    tiles = np.lib.stride_tricks.sliding_window_view(x.astype(f32), (size, size), (1, 2))[:, ::tile, ::tile]
    filters = (of_filter @ weight.astype(f32).transpose(0, 3, 1, 2) @ of_filter.T).astype(x.dtype).astype(f32)
    tiles = (of_input @ tiles @ of_input.T).astype(x.dtype).astype(f32)
    sums = np.einsum("nyxcij,ocij->nyxoij", tiles, filters)
    out = (of_output @ sums @ of_output.T).transpose(0, 1, 4, 2, 5, 3)
    return out.reshape(len(x), x.shape[1] - 2, x.shape[2] - 2, -1).astype(x.dtype)


@pytest.mark.parametrize("dtype", [f16, bfloat16])
@pytest.mark.parametrize("one_sign", [False, True])
def test_a_bias_may_be_added_after_the_sum_was_rounded(rng, dtype, one_sign):
    draw = rng.random if one_sign else rng.standard_normal
    x, weight, bias = (draw(shape).astype(dtype) for shape in ((2, 20, 20, 8), (4, 3, 3, 8), 4))
    sums = Conv2d().reference({"x": widen(x), "weight": widen(weight)})
    inputs = {"x": x, "weight": weight, "bias": bias}
    assert ulpwatch.verify("conv2d", inputs, sums.astype(dtype) + bias)
    a, b, bias = (draw(shape).astype(dtype) for shape in ((4, 64), (64, 2000), 4))
    product = widen(a) @ widen(b)
    inputs = {"a": a, "b": b, "bias": bias}
    assert ulpwatch.verify("gemm", inputs, product.astype(dtype) + bias[:, None])
    assert ulpwatch.verify("gemm", inputs, product.astype(dtype) + bias[:, None], elements_to_validate=3000)
    exact = product + widen(bias)[:, None]
    step = spacing(exact, FORMATS[np.dtype(dtype)])
    assert not ulpwatch.verify("gemm", inputs, (np.trunc(exact / step) * step).astype(dtype))


@pytest.mark.parametrize("dtype", [f16, bfloat16])
@pytest.mark.parametrize("one_sign", [False, True])
@pytest.mark.parametrize("parts", [2, 8])
def test_the_parts_of_a_split_sum_may_be_narrow_if_declared(rng, dtype, one_sign, parts):
    draw, name = rng.random if one_sign else rng.standard_normal, np.dtype(dtype).name
    x = {"a": draw((32, 1024)).astype(dtype), "b": draw((1024, 32)).astype(dtype)}
    stored = split_sum(*x.values(), parts, dtype)
    for out in (np.sum(stored, 0, f32).astype(dtype), sum(stored[1:], stored[0])):
        assert ulpwatch.verify("matmul", x, out, precision={"partials": name})
        undeclared = ulpwatch.verify("matmul", x, out)
        assert f'(partials = "{name}")' in said(undeclared)
    short = np.sum(split_sum(x["a"][:, 64:], x["b"][64:], parts, dtype), 0, f32).astype(dtype)
    assert not ulpwatch.verify("matmul", x, short, precision={"partials": name})


def test_a_split_at_unusual_places_is_told_by_its_size(rng):
    a, b = rng.standard_normal((32, 2000)).astype(f16), rng.standard_normal((2000, 32)).astype(f16)
    out = sum(widen((widen(a[:, k::5]) @ widen(b[k::5])).astype(f16)) for k in range(5)).astype(f16)
    assert '(partials = "float16")' in said(ulpwatch.verify("matmul", {"a": a, "b": b}, out))


@pytest.mark.parametrize("one_sign", [False, True])
def test_three_tf32_products_stand_for_one(rng, one_sign):
    a, b = (rng.random if one_sign else rng.standard_normal)((2, 24, 24), dtype=f32)
    high_a, high_b = tf32(a), tf32(b)
    out = widen(high_a) @ high_b + widen(tf32(a - high_a)) @ high_b + widen(high_a) @ tf32(b - high_b)
    assert ulpwatch.verify("matmul", {"a": a, "b": b}, out.astype(f32), precision={"inputs": "3xtf32"})
    assert not ulpwatch.verify("matmul", {"a": a, "b": b}, high_a @ high_b, precision={"inputs": "3xtf32"})


@pytest.mark.parametrize("scale", [1, 1e-5])
def test_inputs_may_be_narrowed_to_float16_if_declared(rng, scale):
    a, b = rng.standard_normal((2, 48, 48), dtype=f32)
    x = {"a": a * f32(scale), "b": b}
    out = x["a"].astype(f16).astype(f32) @ b.astype(f16).astype(f32)
    assert not ulpwatch.verify("matmul", x, out)
    assert ulpwatch.verify("matmul", x, out, precision={"inputs": "float16"})


def test_a_function_is_offered_tf32_though_its_bias_has_16_bits(rng):
    def linear(a, b, bias):
        return a @ b + bias

    (a, b), bias = rng.standard_normal((2, 32, 32), dtype=f32), rng.standard_normal(32).astype(f16)
    x, out = {"a": a, "b": b, "bias": bias}, linear(tf32(a), tf32(b), bias)
    assert '(inputs = "tf32")' in said(ulpwatch.verify(linear, x, out))
    assert ulpwatch.verify(linear, x, out, precision={"inputs": "tf32"})


@pytest.mark.parametrize("dtype", [f32, f16])
@pytest.mark.parametrize("temperature", [1.005, 1.44 * math.log(2)])
def test_a_wrong_softmax_is_offered_no_declaration(rng, dtype, temperature):
    x = rng.standard_normal((16, 256)).astype(dtype)
    raw = np.exp(widen(x) * temperature)
    report = ulpwatch.verify("softmax", {"x": x}, (raw / raw.sum(1, keepdims=True)).astype(dtype))
    assert not report
    assert "declared" not in said(report)


@pytest.mark.parametrize("dtype", [f32, f16])
def test_fast_math_does_not_excuse_the_other_gelu(rng, dtype):
    x = rng.standard_normal(4096).astype(dtype)
    exact = np.array([value * (1 + math.erf(value / 2**0.5)) / 2 for value in widen(x)], dtype)
    report = ulpwatch.verify("gelu", {"x": x}, exact, {"approximate": "tanh"}, {"fast_math": True})
    assert not report
    assert report.findings[0].cause == "formula"


def test_tf32_allows_nothing_for_float16_inputs(rng):
    a, b = rng.standard_normal((2, 48, 48)).astype(f16)
    out = (widen(a) @ widen(b) + 1e-3 * rng.standard_normal((48, 48))).astype(f32)
    assert "tf32" not in said(ulpwatch.verify("matmul", {"a": a, "b": b}, out))
    assert not ulpwatch.verify("matmul", {"a": a, "b": b}, out, precision={"inputs": "tf32"})


@pytest.mark.parametrize(("dtype", "tile"), [(f32, 2), (f32, 4), (f32, 6), (f16, 2), (f16, 4)])
@pytest.mark.parametrize(("channels", "one_sign"), [(1, False), (64, False), (64, True)])
def test_winograd_passes_if_declared(rng, dtype, tile, channels, one_sign):
    draw, declared = rng.random if one_sign else rng.standard_normal, {"algorithm": "winograd"}
    x = {"x": draw((1, 26, 26, channels)).astype(dtype), "weight": draw((8, 3, 3, channels)).astype(dtype)}
    out = winograd(*x.values(), tile)
    assert ulpwatch.verify("conv2d", x, out, precision=declared)
    undeclared = ulpwatch.verify("conv2d", x, out)
    assert undeclared or '(algorithm = "winograd")' in said(undeclared)
    flipped = winograd(x["x"], x["weight"][:, ::-1], tile)
    with without_diagnosis():
        assert not ulpwatch.verify("conv2d", x, out * dtype(1.05), precision=declared)
    assert one_sign or not ulpwatch.verify("conv2d", x, flipped, precision=declared)


def test_tanh_approx_passes_under_fast_math(rng):
    x = 2 * rng.standard_normal(4096).astype(f32)

    def tanh(values):
        return np.tanh(widen(values)) * (1 + 2.0**-11 * rng.uniform(-1, 1, values.shape))

    def gelu(x, tanh=np.tanh):
        return 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x**3)))

    fast = {"precision": {"fast_math": True}}
    assert "fast_math" in said(ulpwatch.verify("tanh", {"x": x}, tanh(x).astype(f32)))
    assert ulpwatch.verify("tanh", {"x": x}, tanh(x).astype(f32), **fast)
    out = gelu(widen(x), tanh).astype(f32)
    assert ulpwatch.verify("gelu", {"x": x}, out, params={"approximate": "tanh"}, **fast)
    assert ulpwatch.verify(gelu, {"x": x}, out, **fast)
    assert not ulpwatch.verify(gelu, {"x": x}, out)


def test_tritons_exp_passes_on_a_gpu_or_under_fast_math(rng):
    x = rng.uniform(-80, 80, 4096).astype(f32)
    exp = np.exp2(widen(x * f32(math.log2(math.e))))
    for op, given, out in (("exp", x, exp), ("sigmoid", -x, 1 / (1 + exp))):
        assert not ulpwatch.verify(op, {"x": given}, out.astype(f32))
        for precision in ({"hardware": "h100"}, {"fast_math": True}):
            assert ulpwatch.verify(op, {"x": given}, out.astype(f32), precision=precision)


@pytest.mark.parametrize(("op", "function", "ulps"), [("tanh", math.tanh, 5), ("erf", math.erf, 16)])
def test_library_functions_may_use_opencls_limits(rng, op, function, ulps):
    x = rng.standard_normal(4096).astype(f32)
    exact = np.array([function(value) for value in x], f32)
    for limit, passes in ((ulps, True), (4 * ulps, False)):
        out = (exact.view(np.int32) + rng.integers(-limit, limit + 1, 4096, np.int32)).view(f32)
        assert ulpwatch.verify(op, {"x": x}, out).passed == passes


@pytest.mark.parametrize("keys", [64, 512])
def test_float8_attention_may_round_its_weights_to_float8(rng, keys):
    q, k, v = (rng.standard_normal((2, n, 64)).astype(float8_e4m3fn) for n in (32, keys, keys))

    def attend(scale=1 / 8, factor=1, seen=keys):
        scores = widen(q) @ widen(k[:, :seen]).mT * scale
        raw = np.exp(scores - scores.max(-1, keepdims=True))
        weights = widen((raw * factor).astype(float8_e4m3fn)) / factor
        return (weights @ widen(v[:, :seen]) / raw.sum(-1, keepdims=True)).astype(bfloat16)

    x = {"q": q, "k": k, "v": v}
    for precision in ({}, {"hardware": "h100"}):
        for factor in (1, 256):
            assert ulpwatch.verify("attention", x, attend(factor=factor), precision=precision)
        with without_diagnosis():
            assert not ulpwatch.verify("attention", x, attend(scale=1 / 7), precision=precision)
            assert not ulpwatch.verify("attention", x, attend(seen=keys - keys // 32), precision=precision)
    wider = {name: values.astype(bfloat16) for name, values in x.items()}
    assert '(intermediates = "float8_e4m3fn")' in said(ulpwatch.verify("attention", wider, attend()))
    assert ulpwatch.verify("attention", wider, attend(), precision={"intermediates": "float8_e4m3fn"})


def stepwise_gelu(x, cubic=0.044715, slope=0.7978845608028654):
    def stored(values):
        return widen(values.astype(bfloat16))

    x = widen(x)
    inner = stored(slope * stored(x + stored(cubic * stored(x**3))))
    return (stored(0.5 * x) * stored(1 + stored(np.tanh(inner)))).astype(bfloat16)


def test_a_function_computed_step_by_step_is_offered_intermediates(rng):
    x = (rng.standard_normal(20_000) - 1).astype(bfloat16)
    report = ulpwatch.verify("gelu", {"x": x}, stepwise_gelu(x), params={"approximate": "tanh"})
    assert '(intermediates = "bfloat16")' in said(report)


@pytest.mark.parametrize("dtype", [f32, f16, bfloat16])
@pytest.mark.parametrize("cubic", [0.0447, 0.044, 0.05, 0.035, 0])
def test_a_wrong_formula_is_offered_no_declaration(rng, dtype, cubic):
    x = (2 * rng.standard_normal(20_000)).astype(dtype)
    out = 0.5 * widen(x) * (1 + np.tanh(0.7978845608028654 * (widen(x) + cubic * widen(x) ** 3)))
    report = ulpwatch.verify("gelu", {"x": x}, out.astype(dtype), params={"approximate": "tanh"})
    assert "declared" not in said(report)
    assert not report or (cubic, dtype) == (0.0447, bfloat16)

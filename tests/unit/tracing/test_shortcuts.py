"""The shortcuts that large tensors take give what the plain formulas do."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ulpwatch
from ulpwatch.error_model.precision import Arithmetic, Precision
from ulpwatch.tensors import parallel
from ulpwatch.tensors.dtypes import DTYPES, FORMATS
from ulpwatch.tensors.parallel import SPLIT_FROM_ELEMENTS
from ulpwatch.tracing import changes, noise, products
from ulpwatch.tracing.changes import Noise, Rounding, changed
from ulpwatch.tracing.function import TracedFunction
from ulpwatch.tracing.products import Products
from ulpwatch.tracing.steps import FLOAT64, Kind, Site, Step, Value

F32 = np.float32
VISIT = Site(None, (), "", 0), 0


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def estimate(reference, inputs, dtype):
    function = TracedFunction(lambda x: {"": reference(**x)}, inputs, "numpy")
    function.require_reproducible()
    arithmetic = Arithmetic.derive(Precision(), [np.dtype(dtype)], np.dtype(dtype))
    return function.estimate({"": function.outputs[""].astype(dtype)}, arithmetic, 16)[""]


def awkward(seed):
    """Values of every size, with ties of each format, zeros, infinities and NaNs, in rows of odd length."""
    random = np.random.default_rng(seed)
    shape = SPLIT_FROM_ELEMENTS // 1000, 1021
    values = random.integers(-(2**63), 2**63 - 1, shape).view(np.float64)
    values[::2] = np.ldexp(random.integers(-4096, 4096, shape), random.integers(-165, 20, shape))[::2]
    values[0, :8] = 0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, np.finfo(float).max, 1 + 2.0**-24
    return values


@pytest.fixture(params=[True, False], ids=["compiled", "in pieces"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(changes, "has_compiler", lambda: request.param)
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("scale", [1.0, 0.83])
def test_rounding_of_a_large_tensor_is_the_formulas(either_path, dtype, scale):
    values, rounding = awkward(0), Rounding(FORMATS[DTYPES[dtype]], scale)
    expected = rounding(values)
    assert np.array_equal(changed(rounding, values.T), expected.T, equal_nan=True)
    rounded = changed(rounding, values, overwrite=True)
    assert np.array_equal(rounded, expected, equal_nan=True)
    assert np.array_equal(np.signbit(rounded[expected == 0]), np.signbit(expected[expected == 0]))


def test_noise_of_a_large_tensor_is_the_formulas(either_path):
    values, own, shared = awkward(0), np.abs(awkward(1)), np.abs(awkward(2))
    draw = Noise(2**64 - 59, 0.4, -1.0, 0.125)
    for operands in ((own, shared), (own[0], 0.5), (np.abs(values) / 64, np.abs(values) / 8)):
        assert np.array_equal(changed(draw, values, *operands), draw(values, *operands), equal_nan=True)
    scattered = changed(Noise(7), values, deviations=lambda x: (np.abs(x) / 64,))
    assert np.array_equal(scattered, Noise(7)(values, np.abs(values) / 64), equal_nan=True)
    assert np.array_equal(values, awkward(0), equal_nan=True)


def remembered(a, b, room=2**26):
    step = Step("matmul", Kind.MATMUL, [Value(a), Value(b, raw=True)], lambda x: [x[0] @ x[1]], FLOAT64)
    known = Products(room)
    known.remember(VISIT, step, a @ b)
    return lambda *operands, roughly=True: known.recall(VISIT, step, list(operands), roughly)


def test_a_product_is_recalled_only_for_operands_that_it_can_stand_for():
    a, b = normal(256, 300), normal(256, 300, seed=1, dtype=F32).astype(float).T
    recall, noisy = remembered(a, b), a * (1 + 2.0**-20 * normal(256, 300, seed=2))
    assert np.array_equal(recall(a.copy(), b.copy(), roughly=False), a @ b)
    assert np.abs(recall(noisy, b) - noisy @ b).max() < 2.0**-12 * np.abs((noisy - a) @ b).max()
    assert recall(noisy, b, roughly=False) is None
    assert recall(a[::-1], b, roughly=False) is None
    assert recall(noisy, 2 * b) is None
    assert recall(a, 2 * b) is None
    assert recall(a[1:], b) is None
    assert remembered(a, b, room=2**20)(a, b) is None


def test_rows_that_rounding_made_equal_give_equal_results():
    row, b = normal(1, 256, dtype=F32).astype(float), normal(256, 256, seed=1, dtype=F32).astype(float)
    recall = remembered(row * (1 + 1e-9 * normal(256, 256, seed=2)), b)
    result = recall(np.tile(row, (256, 1)), b)
    assert np.mean(result == result[0]) > 0.99


@pytest.mark.parametrize("size", [1e-60, 1e60, np.inf])
def test_noise_that_float32_cannot_hold_is_not_multiplied_in_it(size):
    a, b = normal(256, 256), normal(256, 256, seed=1, dtype=F32).astype(float)
    a[-1] *= size
    with np.errstate(all="ignore"):
        assert remembered(a, b)(a * (1 + 2.0**-20), b) is None


def test_a_product_whose_rows_underflow_in_float16_is_computed_afresh():
    x, w = normal(256, 256, dtype=np.float16), np.abs(normal(256, 256, seed=1, dtype=np.float16))
    x[::2] -= 23
    exact = np.exp(x.astype(float))
    assert remembered(exact, w.astype(float))(exact.astype(np.float16).astype(float), w.astype(float)) is None


def centred(x, w, bias):
    hidden = np.maximum(x @ w / 3 + bias, 0)
    return hidden - hidden.mean(-1, keepdims=True)


@pytest.mark.parametrize("dtype", [F32, np.float16])
def test_pieces_leave_the_tolerance_as_it_is(either_path, dtype, monkeypatch):
    shapes = {"x": (50, 16), "w": (16, 30), "bias": (30,)}
    inputs = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    # Some results lie at the kink.
    inputs["bias"] = -(inputs["x"] @ inputs["w"] / 3)[0]

    whole = estimate(centred, inputs, dtype)
    for module in (changes, noise, parallel):
        monkeypatch.setattr(module, "SPLIT_FROM_ELEMENTS", 256)
    for module in (changes, parallel):
        monkeypatch.setattr(module, "PIECE_ELEMENTS", 200)
    assert np.array_equal(estimate(centred, inputs, dtype).noise, whole.noise)


def layers(x, up, down):
    hidden = x @ up
    hidden /= 16
    return (down.T @ np.tanh(hidden).T).T @ up


@pytest.mark.parametrize("dtype", [F32, bfloat16, np.float64])
def test_kept_products_leave_the_tolerance_as_it_is(dtype, monkeypatch):
    inputs = {name: normal(256, 256, seed=n, dtype=dtype) for n, name in enumerate(("x", "up", "down"))}

    short = estimate(layers, inputs, dtype)
    monkeypatch.setattr(products, "_LEAST_INTENSITY", np.inf)
    plain = estimate(layers, inputs, dtype)
    assert np.array_equal(short.expected, plain.expected)
    assert short.noise.mean() == pytest.approx(plain.noise.mean(), rel=0.01)
    assert short.spread.limits["rms"] == pytest.approx(plain.spread.limits["rms"], rel=0.02)


def test_a_random_order_of_a_products_rows_is_not_reproducible():
    x, w = normal(256, 256, dtype=F32), normal(256, 256, seed=1, dtype=F32)
    stream = np.random.default_rng(0)
    report = ulpwatch.verify(lambda x, w: x[stream.permutation(256)] @ w, {"x": x, "w": w}, x @ w)
    assert "other values at each call" in str(report)


def test_an_output_that_nearly_repeats_an_input_keeps_its_own_values():
    x = normal(256, 256, dtype=F32)
    order = [*range(254), 255, 254]
    outputs = TracedFunction(lambda t: {"same": t["x"], "other": t["x"][order]}, {"x": x}, "numpy").outputs
    assert outputs["same"].dtype == FLOAT64
    assert np.array_equal(outputs["same"], x)
    assert np.array_equal(outputs["other"], x[order])

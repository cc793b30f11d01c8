"""`auto` on very long sums, and its quick tests over every kind of data and shape."""

import numpy as np
import pytest

import ulpwatch
from tests.unit.rules import test_auto_intermediates, test_auto_sums, test_auto_verdict
from tests.unit.rules.emulated import DATA, KERNELS, ORDERS, F, sequential, truncated

# Fixtures.
rng = test_auto_sums.rng
dtype, draw, stored = (
    test_auto_intermediates.dtype,
    test_auto_intermediates.draw,
    test_auto_intermediates.stored,
)


@pytest.mark.parametrize("data", [name for name in DATA if name not in test_auto_sums.QUICK_DATA])
@pytest.mark.parametrize("op", KERNELS)
def test_a_correct_kernel_passes_in_any_order(op, data, rng):
    test_auto_sums.test_a_correct_kernel_passes_in_any_order(op, data, rng)


@pytest.mark.parametrize(
    ("op", "shape", "scale"),
    [
        ("softmax", (8, 32000), 3),
        ("softmax", (8, 50257), 3),
        ("rms_norm", (2, 2**18), 1),
        ("rms_norm", (1, 2**20), 1),
    ],
)
def test_a_large_running_sum_may_absorb_small_terms(op, shape, scale, rng):
    inputs = {"x": (scale * rng.standard_normal(shape)).astype(F)}
    inputs |= {"weight": np.ones(shape[-1], F)} if op == "rms_norm" else {}
    output = KERNELS[op](sequential, **inputs)
    assert ulpwatch.verify(op, inputs, output).passed
    assert not ulpwatch.verify(op, inputs, output * F(1.005)).passed


def test_zeros_are_not_a_long_signed_sum(rng):
    x = rng.standard_normal((4, 2**20)).astype(np.float16)
    assert ulpwatch.verify("sum", {"x": x}, sequential(x).astype(np.float16)).passed
    assert ulpwatch.verify("sum", {"x": x}, np.zeros(4, np.float16)).checks[0].failures == 4


@pytest.mark.parametrize("dtype", [F, np.float16])
@pytest.mark.parametrize("values", [(0.1, 0.3), (0.7, 1.1), (1 / 3, 0.05), (1.9, 0.013)])
@pytest.mark.usefixtures("seldom_diagnosed")
def test_a_long_product_of_constants_may_not_drop_a_tile(values, dtype):
    a, b = np.full((1, 65536), values[0], dtype), np.full((65536, 1), values[1], dtype)
    for order in ORDERS.values():
        ulpwatch.assert_op("matmul", {"a": a, "b": b}, KERNELS["matmul"](order, a, b))
        ulpwatch.assert_op("sum", {"x": a}, order(a.astype(F)))
    pairwise, batch = ORDERS["pairwise"], {"a": a[None], "b": b[None]}
    dropped = KERNELS["matmul"](pairwise, a[:, 128:], b[128:])
    assert not ulpwatch.verify("matmul", {"a": a, "b": b}, dropped)
    assert not ulpwatch.verify("sum", {"x": a}, pairwise(a[:, 128:].astype(F)))
    ulpwatch.assert_op("gemm", batch, KERNELS["matmul"](sequential, a * F(0.3), b)[None], {"alpha": 0.3})
    assert not ulpwatch.verify("gemm", batch, dropped[None] * F(0.3), {"alpha": 0.3})


def test_waves_and_runs_of_one_sign_may_pile_up(rng):
    places, sizes = np.arange(2**19), 1 + rng.random((4, 2**19))
    for periods in (8, 16):
        wave = (np.sin(places * 2 * np.pi * periods / places.size) * sizes).astype(F)
        ulpwatch.assert_op("sum", {"x": wave}, sequential(wave))
    runs = ((-1.0) ** (places // 32) * sizes).astype(F)
    ulpwatch.assert_op("sum", {"x": runs}, sequential(sequential(runs.reshape(4, -1, 64).mT)))


@pytest.mark.parametrize("shape", [(1, 4096), (3, 1024), (48, 256)])
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.usefixtures("seldom_diagnosed")
def test_a_norm_may_keep_its_scale_in_16_bits(op, shape, dtype, draw, stored):
    for size in (0.3, 0.9, 1.7, 5):
        x, weight = draw(*shape, scale=size), draw(shape[1])
        centred = x.astype(F) - (op == "layer_norm") * x.astype(F).mean(-1, keepdims=True)
        root, eps = np.sqrt(np.square(centred).mean(-1, keepdims=True) + F(1e-5)), {"eps": 1e-5}
        for normalised in (centred * stored(1 / root), centred / stored(root)):
            ulpwatch.assert_op(op, {"x": x}, normalised.astype(dtype), eps)
            weighted = stored(normalised) * weight.astype(F)
            ulpwatch.assert_op(op, {"x": x, "weight": weight}, weighted.astype(dtype), eps)
        assert not ulpwatch.verify(op, {"x": x}, truncated(centred / root, dtype), eps)


@pytest.mark.parametrize(("sharpness", "shift"), [(0, 1), (1, 3), (4, 0), (16, 0)])
def test_attention_may_not_truncate_however_peaked_or_offset(sharpness, shift, dtype, draw, stored):
    inputs = {
        "q": draw(2, 64, 64, scale=sharpness),
        "k": draw(2, 200, 64),
        "v": draw(2, 200, 64, shift=shift),
    }
    q, k, v = (x.astype(F) for x in inputs.values())
    scores = q @ k.mT / 8
    raw = np.exp(scores - scores.max(-1, keepdims=True))
    total = raw.sum(-1, keepdims=True)
    ulpwatch.assert_op("attention", inputs, (stored(raw / total) @ v).astype(dtype))
    ulpwatch.assert_op("attention", inputs, (stored(raw) @ v / total).astype(dtype))
    assert not ulpwatch.verify("attention", inputs, truncated(stored(raw) @ v / total, dtype))


@pytest.mark.parametrize("op", KERNELS)
def test_truncation_in_place_of_rounding_fails(op, dtype):
    test_auto_verdict.test_truncation_in_place_of_rounding_fails(op, dtype)

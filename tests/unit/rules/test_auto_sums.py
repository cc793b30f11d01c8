"""Long sums: correct ones pass on hard inputs, and the allowance stays tight on ordinary ones."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ulpwatch
from tests.unit.rules.emulated import DATA, KERNELS, ORDERS, F, inputs_for, sequential
from ulpwatch.tensors.rounding import round_to

# tests/slow/test_auto_sweeps.py has the rest of DATA.
QUICK_DATA = ["normal", "constant", "spike"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("data", QUICK_DATA)
@pytest.mark.parametrize("op", KERNELS)
def test_a_correct_kernel_passes_in_any_order(op, data, rng):
    for dtype, length in ((F, 4096), (F, 33), (np.float16, 1000), (bfloat16, 256)):
        inputs = inputs_for(op, data, length, dtype, rng, rows=3)
        for order in ("sequential", rng.choice(list(ORDERS)[1:])):
            ulpwatch.assert_op(op, inputs, round_to(KERNELS[op](ORDERS[order], **inputs), np.dtype(dtype)))


@pytest.mark.parametrize("data", ["constant", "lognormal", "spike", "two values"])
def test_sequential_convolutions_and_gemms_pass(data, rng):
    x, weight = (DATA[data](rng, (4, 4608)).astype(F) for _ in range(2))
    bias = F([0.1, 3e4, -7, 0])
    terms = np.concatenate([np.broadcast_to(bias[:, None], (4, 4, 1)), x[:, None] * weight], -1)
    output = sequential(terms)
    images = {"x": x.reshape(4, 3, 3, 512), "weight": weight.reshape(4, 3, 3, 512), "bias": bias}
    ulpwatch.assert_op("conv2d", images, output.reshape(4, 1, 1, 4))
    matrices = {"a": x[None], "b": weight.T[None], "c": np.broadcast_to(bias, (1, 4, 4))}
    ulpwatch.assert_op("gemm", matrices, output[None], {"beta": 1})


def test_an_online_softmax_may_rescale_at_every_element():
    x = np.arange(4096, dtype=F) * F(2.0**-12 * 0.75)
    total = F(1)
    for step in np.diff(x):
        total = total * np.exp(-step) + F(1)
    assert ulpwatch.verify("softmax", {"x": x}, np.exp(x - x[-1]) / total).passed


def test_a_long_signed_product_may_not_drop_its_last_terms(rng):
    a, b = inputs_for("matmul", "normal", 65536, bfloat16, rng).values()
    for kept, passes in ((65536, True), (65504, False)):
        output = KERNELS["matmul"](sequential, a[:, :kept], b[:kept]).astype(bfloat16)
        assert ulpwatch.verify("matmul", {"a": a, "b": b}, output).passed == passes


def test_equal_terms_that_add_exactly_earn_no_drift():
    ones = np.ones((2, 16384), F)
    assert not ulpwatch.verify("matmul", {"a": ones, "b": ones.T}, np.full((2, 2), 16383, F)).passed
    assert not ulpwatch.verify("sum", {"x": ones}, np.full(2, 16383, F)).passed


@pytest.mark.parametrize("data", ["normal", "uniform"])
def test_a_matrix_unit_may_truncate_its_accumulator(data, rng):
    inputs = inputs_for("matmul", data, 8192, np.float16, rng)
    a, b = (x.astype(np.float64) for x in inputs.values())
    total = np.zeros((8, 8))
    for k in range(0, 8192, 16):
        total = ((total + a[:, k : k + 16] @ b[k : k + 16]).view(np.int64) >> 29 << 29).view(np.float64)
    assert ulpwatch.verify("matmul", inputs, total.astype(F)).passed


@pytest.mark.parametrize("data", ["normal", "uniform", "constant", "two values"])
def test_declared_tf32_covers_truncated_operands(data, rng):
    inputs = inputs_for("matmul", data, 8192, F, rng)
    a, b = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(F) for x in inputs.values())
    assert ulpwatch.verify("matmul", inputs, a @ b, precision={"inputs": "tf32"}).passed


def test_declared_tf32_still_catches_a_missing_term(rng):
    a, b = inputs_for("matmul", "normal", 8192, F, rng).values()
    report = ulpwatch.verify("matmul", {"a": a, "b": b}, a[:, 1:] @ b[1:], precision={"inputs": "tf32"})
    assert not report.passed


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_sums_near_the_ends_of_float64_keep_their_allowance(scale, rng):
    a, b = (x * scale for x in inputs_for("matmul", "normal", 512, np.float64, rng).values())
    output = np.cumsum(a[:, None] * b.T, -1)[..., -1]
    assert ulpwatch.verify("matmul", {"a": a, "b": b}, output).passed
    assert not ulpwatch.verify("matmul", {"a": a, "b": b}, output * (1 + 1e-12)).passed

"""Underflow in a function's steps excuses small errors, and no loss of a result."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ulpwatch

F16, F32 = np.float16, np.float32
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def with_low_rows(shift, dtype):
    """The first quarter of the rows of `x` is lower by `shift`."""
    x = normal(64, 64)
    x[:16] -= shift
    return {"x": x.astype(dtype), "w": np.abs(normal(64, 32, seed=1)).astype(dtype)}


def exact(function, inputs, dtype):
    return function(**{name: x.astype(float) for name, x in inputs.items()}).astype(dtype)


def widened(x):
    return x.astype(np.promote_types(x.dtype, F32))


def log_of_product(x, w):
    return np.log(np.exp(x) @ w)


def widened_log_of_product(x, w):
    return np.log(np.exp(widened(x)) @ widened(w))


def weighted_mean(x, w):
    weights = np.exp(x)
    return weights @ w / weights.sum(-1, keepdims=True)


def with_eps(x, w):
    weights = np.exp(x)
    return weights @ w / (weights.sum(-1, keepdims=True) + 1e-100)


def stable_log_of_product(x, w):
    top = x.max(-1, keepdims=True)
    return top + log_of_product(x - top, w)


def stable_mean(x, w):
    return weighted_mean(x - x.max(-1, keepdims=True), w)


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (log_of_product, stable_log_of_product),
        (widened_log_of_product, stable_log_of_product),
        (weighted_mean, stable_mean),
        (with_eps, stable_mean),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "shift"), [(F16, 19), (F16, 23), (F16, 40), (F32, 104), (F32, 200), (bfloat16, 100)]
)
def test_a_stable_kernel_passes_and_one_that_is_off_in_the_low_rows_fails(function, kernel, dtype, shift):
    inputs = with_low_rows(shift, dtype)
    output = kernel(*map(widened, inputs.values())).astype(dtype)
    assert ulpwatch.verify(function, inputs, output)
    output[:16] *= dtype(1.1)
    assert ulpwatch.verify(function, inputs, output).failed


@pytest.mark.parametrize(
    ("dtype", "shift", "precision"),
    [
        (F32, 23, {"inputs": "float16"}),
        (F32, 23, {"intermediates": "float16"}),
        (F32, 90, {"flush_to_zero": True}),
        (F16, 14, {"hardware": "mi200"}),
    ],
    ids=str,
)
def test_no_declaration_excuses_a_lost_result(dtype, shift, precision):
    inputs = with_low_rows(shift, dtype)
    output = exact(widened_log_of_product, inputs, F32)
    assert ulpwatch.verify(widened_log_of_product, inputs, output, precision=precision)
    output[:16] *= 1.1
    assert ulpwatch.verify(widened_log_of_product, inputs, output, precision=precision).failed


@pytest.mark.parametrize(("dtype", "shift"), [(F16, 18), (F16, 19), (F16, 23), (F32, 200)])
def test_a_kernel_that_underflows_as_written_is_told_so(dtype, shift):
    inputs = with_low_rows(shift, dtype)
    report = ulpwatch.verify(log_of_product, inputs, log_of_product(**inputs))
    assert report.failed
    assert any(f"exp underflowing in {dtype.__name__}" in x.message for x in report.findings)


def test_a_mask_in_the_output_does_not_hide_the_loss():
    def masked(x, w):
        return widened_log_of_product(x, w) + np.triu(np.full((64, 32), -1e9, F32), 24)

    inputs = with_low_rows(19, F16)
    output = exact(masked, inputs, F32)
    assert ulpwatch.verify(masked, inputs, output)
    output[:16, :24] += 0.1
    assert ulpwatch.verify(masked, inputs, output).failed


@pytest.mark.parametrize("mask", [-1e4, float(bfloat16(-1e4))])
def test_nor_does_a_mild_mask(mask):
    def masked(x, w):
        return np.where(np.arange(32) < 24, weighted_mean(widened(x), widened(w)), F32(mask))

    inputs = with_low_rows(23, F16)
    output = exact(masked, inputs, F32)
    assert ulpwatch.verify(masked, inputs, output)
    output[:16, :24] *= 1.1
    assert ulpwatch.verify(masked, inputs, output).failed


def test_rows_that_are_tiny_beside_the_others_may_be_lost():
    def product(x, w):
        return np.exp(widened(x)) @ widened(w)

    inputs = with_low_rows(23, F16)
    output = widened(np.exp(inputs["x"])) @ widened(inputs["w"])
    assert not output[:16].any()
    assert ulpwatch.verify(product, inputs, output)


@pytest.mark.parametrize(
    ("dtype", "size", "precision"), [(F16, 1e-4, {}), (F32, 1e-19, {"flush_to_zero": True})]
)
def test_an_output_below_its_normal_range_may_have_terms_that_underflow(dtype, size, precision):
    def dot(x, y):
        return (x * y).sum(-1)

    x, y = ((np.abs(normal(32, 64, seed=seed)) * size).astype(dtype) for seed in (0, 1))
    terms = x * y
    terms = np.where(terms < np.finfo(dtype).tiny, 0, terms) if precision else terms
    output = widened(terms).sum(-1).astype(dtype)
    assert not ulpwatch.verify(dot, {"x": x, "y": y}, output, precision=precision).failed


def test_values_just_above_the_normal_range_excuse_no_loss():
    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    inputs = {"x": np.random.default_rng(0).uniform(-86.5, -84, (64, 64)).astype(F32)}
    output = exact(softmax, inputs, F32)
    assert ulpwatch.verify(softmax, inputs, output)
    output[:16] *= 1.1
    assert ulpwatch.verify(softmax, inputs, output).failed


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x, w: (np.exp(x) @ w).argmax(-1), np.int64),
        (lambda x, w: w[np.exp(x).argmax(-1)], F16),
        (lambda x, w: weighted_mean(x, w) > 0.8, bool),
    ],
    ids=["indices", "gathered", "compared"],
)
def test_a_choice_that_underflow_decides_is_no_tie(function, dtype):
    inputs = with_low_rows(23, F16)
    assert ulpwatch.verify(function, inputs, exact(function, inputs, dtype))
    assert ulpwatch.verify(function, inputs, function(**inputs)).failed


def test_the_tail_of_a_softmax_may_be_sorted_in_any_order():
    def order(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return np.argsort(weights / weights.sum(-1, keepdims=True))

    x = (normal(16, 64) * 8).astype(F16)
    assert (order(x) != order(x.astype(float))).any()
    assert ulpwatch.verify(order, {"x": x}, order(x))


def test_an_output_that_cancels_has_nothing_to_lose():
    def bias_gradient(g):
        return widened((g - g.mean(0)).astype(F16)).sum(0)

    g = (normal(128, 64) * 3e-6).astype(F32)
    assert not ulpwatch.verify(bias_gradient, {"g": g}, bias_gradient(g)).failed


@pytest.mark.parametrize(("size", "passes"), [(2e-6, True), (1.3e-6, True), (1e-7, False)])
def test_chance_does_not_fail_errors_that_are_near_the_limit(size, passes):
    def gradient(g, w):
        return widened(g.astype(F16)) @ w

    inputs = {"g": (normal(64, 64) * size).astype(F32), "w": normal(64, 64, seed=1).astype(F32)}
    assert ulpwatch.verify(gradient, inputs, gradient(**inputs)).passed == passes


def test_underflow_that_changes_nothing_costs_only_two_runs():
    calls = []

    def attention(x, w, mask):
        calls.append(1)
        return stable_mean(x + mask, w)

    inputs = {
        "x": normal(64, 64) * 8,
        "w": normal(64, 32, seed=1),
        "mask": np.triu(np.full((64, 64), -200), 1),
    }
    inputs = {name: x.astype(bfloat16) for name, x in inputs.items()}
    output = exact(attention, inputs, bfloat16)
    calls.clear()
    assert ulpwatch.verify(attention, inputs, output)
    assert len(calls) <= 2 + 16 + 2


def test_the_step_that_loses_whole_rows_is_named_even_if_they_keep_some_digits():
    def function(x, y):
        tail = np.exp(y - y.max(-1, keepdims=True)).sum(-1, keepdims=True)
        return (np.log(x * x) + 14) * tail

    x = np.random.default_rng(0).uniform(6e-4, 9e-4, (64, 64))
    inputs = {"x": x.astype(F16), "y": (normal(64, 64) * 8).astype(F16)}
    report = ulpwatch.verify(function, inputs, function(**inputs))
    assert "product underflowing in float16" in report.findings[0].message

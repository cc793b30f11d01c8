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

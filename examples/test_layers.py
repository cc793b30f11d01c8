"""An ordinary test suite that knows nothing of ulpwatch. Try `pytest examples/test_layers.py --ulpwatch`.

It is green. Yet zeros would pass two of its tests, and one of those hides a real bug.
"""

import numpy as np
from numpy.testing import assert_allclose, assert_array_almost_equal, assert_array_equal

# The dtype in which `layer_norm` keeps each row's variance.
VARIANCE_DTYPE = np.float32


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def layer_norm(x):
    variance = x.var(axis=-1, keepdims=True).astype(VARIANCE_DTYPE)
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(variance.astype(x.dtype) + 1e-5)


def mse_loss(x, target):
    return ((x - target) ** 2).mean(), 2 * (x - target) / x.size


def mean_pool_backward(grad, length):
    # The bug: it should divide by `length`.
    return np.repeat(grad[:, None], length, axis=1) / (2 * length)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def exact_softmax(x):
    exponentials = np.exp(x.astype(np.float64))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def test_softmax_over_a_vocabulary():
    x = normal(4, 32000)
    assert_allclose(softmax(x), exact_softmax(x), rtol=1e-2, atol=1e-2)


def test_softmax_over_heads():
    x = normal(64, 64)
    assert_array_almost_equal(softmax(x), exact_softmax(x), decimal=2)


def test_softmax_keeps_the_order():
    x = normal(64, 64)
    assert_array_equal(softmax(x).argmax(axis=-1), x.argmax(axis=-1))


def test_layer_norm():
    x = normal(64, 256)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(axis=-1, keepdims=True)) / np.sqrt(wide.var(axis=-1, keepdims=True) + 1e-5)
    assert_allclose(layer_norm(x), expected, rtol=5e-4, atol=1e-5)


def test_mse_loss():
    x, target = normal(128, 256), normal(128, 256, seed=1)
    difference = x.astype(np.float64) - target
    loss, grad = mse_loss(x, target)
    assert_allclose(loss, np.mean(difference**2), rtol=1e-5)
    assert_allclose(grad, 2 * difference / x.size, atol=1e-3)


def test_mean_pool_backward():
    grad = normal(16)
    assert_allclose(mean_pool_backward(grad, 4096), np.outer(grad, np.full(4096, 1 / 4096)), atol=1e-3)

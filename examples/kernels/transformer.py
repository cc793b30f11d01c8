"""The kernels of a small transformer block, in float32."""

import numpy as np


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * weight


def matmul(a, b):
    return a @ b


def add(a, b):
    return a + b


def gelu_by_sigmoid(x):
    """The bug: the quick approximation, where the model was trained with the exact function."""
    return x / (1 + np.exp(np.float32(-1.702) * x))

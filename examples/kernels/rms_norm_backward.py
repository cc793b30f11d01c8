"""The gradients of RMS normalisation, written out in NumPy."""

import numpy as np


def reference(x, weight, dy, eps):
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    unit, weighted = x * scale, dy * weight
    dx = scale * (weighted - unit * (weighted * unit).mean(-1, keepdims=True))
    return {"dx": dx, "dweight": (dy * unit).sum(0)}

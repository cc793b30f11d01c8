"""Causal attention as a flash kernel computes it: keys in blocks, with a running maximum and sum."""

import numpy as np

BLOCK = 16


def attention(q, k, v, scale):
    dtype = q.dtype
    q, k, v = (tensor.astype(np.float32) for tensor in (q, k, v))
    positions = np.arange(q.shape[-2])[:, None]
    maximum = np.full((*q.shape[:-1], 1), -np.inf, np.float32)
    total, output = np.zeros_like(maximum), np.zeros_like(q)
    for first in range(0, k.shape[-2], BLOCK):
        keys, values = k[..., first : first + BLOCK, :], v[..., first : first + BLOCK, :]
        scores = q @ keys.mT * np.float32(scale)
        scores[..., first + np.arange(keys.shape[-2]) > positions] = -np.inf
        raised = np.maximum(maximum, scores.max(-1, keepdims=True))
        weights, rescale = np.exp(scores - raised), np.exp(maximum - raised)
        total = total * rescale + weights.sum(-1, keepdims=True)
        output = output * rescale + weights.astype(dtype).astype(np.float32) @ values
        maximum = raised
    return (output / total).astype(dtype)

"""Tensors to spoil, and the findings that come back."""

import ml_dtypes
import numpy as np

import ulpwatch
from ulpwatch.ops import parse_op

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def reference(op, inputs, **params):
    return parse_op(op, params).reference({name: x.astype(np.float64) for name, x in inputs.items()})


def spoiled(expected, where, size=1.0):
    actual = expected.copy()
    actual[where] += (size * normal(*expected.shape, seed=9)).astype(expected.dtype)[where]
    return actual


def findings(report):
    assert not report.passed
    return [(entry["cause"], entry["message"]) for entry in report.to_dict()["findings"]]


def compared(actual, expected, checks=None, **keywords):
    return findings(ulpwatch.compare(actual, expected, checks, **keywords))


def verified(op, inputs, actual, dtype=np.float32, **keywords):
    return findings(ulpwatch.verify(op, inputs, np.asarray(actual).astype(dtype), **keywords))


def causes(found):
    return [cause for cause, _ in found]

"""Faults of rope's modes with sections, and of softmax sinks."""

import numpy as np
import pytest

import ulpwatch
from tests.unit.diagnose.samples import normal, reference, verified

X = normal(2, 9, 3, 64)
POSITIONS = np.random.default_rng(0).integers(1, 200, (3, 9), np.int32)
MROPE = {"mode": "mrope", "sections": [8, 12, 12]}
VISION = {"mode": "vision", "sections": [16, 16]}


@pytest.mark.parametrize(
    ("declared", "used", "positions", "words"),
    [
        (MROPE, {}, POSITIONS[[0, 0, 0]], "the first row of positions in every section"),
        (MROPE, {}, POSITIONS[[0, 2, 1]], "rows 1 and 2 of positions swapped"),
        (MROPE, {}, POSITIONS.reshape(9, 3).T, "read as [tokens, 3]"),
        (MROPE, {}, POSITIONS + 1, "1 too high"),
        (MROPE, {"sections": [9, 11, 12]}, POSITIONS, "sections = [9, 11, 12]"),
        (MROPE, {"sections": [4, 6, 6]}, POSITIONS, "sections = [4, 6, 6]"),
        (MROPE, {"freq_base": 3e4}, POSITIONS, "freq_base = 30000"),
        ({**MROPE, "sections": [12, 10, 10]}, {"mode": "imrope"}, POSITIONS, "the sections are interleaved"),
        ({"mode": "imrope", "sections": [12, 10, 10]}, {"mode": "mrope"}, POSITIONS, 'mode = "mrope"'),
        (VISION, {"mode": "mrope", "freq_base": 1e8}, POSITIONS, "do not start again"),
        (VISION, {"inverse": True}, POSITIONS, "turns the wrong way"),
    ],
)
def test_rope_faults_are_named(declared, used, positions, words):
    actual = reference("rope", {"x": X, "positions": positions}, **declared | used)
    [(cause, message)] = verified("rope", {"x": X, "positions": POSITIONS}, actual, params=declared)
    assert (cause, words in message) == ("formula", True), message


def test_sections_that_pair_neighbours_are_named():
    halves = np.concatenate([X[..., ::2], X[..., 1::2]], -1)
    turned = reference("rope", {"x": halves, "positions": POSITIONS}, **MROPE)
    actual = np.stack(np.split(turned, 2, -1), -1).reshape(X.shape)
    [(_, message)] = verified("rope", {"x": X, "positions": POSITIONS}, actual, params=MROPE)
    assert "neighbours paired" in message


@pytest.mark.parametrize("shape", [(20,), (5, 20), (2, 3, 5, 20)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_sink_counts_in_the_denominator(shape, dtype):
    x, sinks = normal(*shape, dtype=dtype), 2 + normal(*shape[-3:-2] or (1,))
    weights, inputs = np.exp(x.astype(float)), {"x": x, "sinks": sinks}
    totals = weights.sum(-1, keepdims=True)
    right = weights / (totals + np.exp(sinks[:, None, None] if len(shape) > 2 else sinks))
    for precision in ({}, {"intermediates": "float16"}):
        ulpwatch.assert_op("soft_max", inputs, right.astype(dtype), precision=precision)
    assert "without its input sinks" in verified("soft_max", inputs, weights / totals, dtype)[0][1]


@pytest.mark.parametrize(
    ("words", "used"),
    [("multiplied by scale", [0.5, 1.5, 1]), ("next head", [3, 2, 1]), ("first head", [1, 1, 1])],
)
def test_wrong_sinks_are_named(words, used):
    inputs = {"x": normal(3, 5, 20), "sinks": np.float32([1, 3, 2])}
    actual = reference("soft_max", inputs | {"sinks": np.float32(used)}, scale=0.5)
    assert words in verified("soft_max", inputs, actual, params={"scale": 0.5})[0][1]

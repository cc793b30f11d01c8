"""Kernels that keep values in 16 bits pass, and ones that truncate do not hide among them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ulpwatch
from tests.unit.rules.emulated import F, truncated


@pytest.fixture(params=[np.float16, bfloat16])
def dtype(request):
    return request.param


@pytest.fixture
def draw(dtype):
    rng = np.random.default_rng(0)
    return lambda *shape, scale=1, shift=0: (rng.standard_normal(shape) * scale + shift).astype(dtype)


@pytest.fixture
def stored(dtype):
    return lambda values: values.astype(dtype).astype(F)


def test_a_scale_near_a_tie_may_round_either_way(dtype, draw, stored):
    x, weight = draw(1, 4096), draw(4096)
    step = 2.0**-10 if dtype == np.float16 else 2.0**-7
    mean_square = np.square(x.astype(float)).mean()
    below = np.ceil(np.sqrt(mean_square) / step + 8) * step
    params = {"eps": float((below + step / 2) ** 2 - mean_square)}
    for root in (below, below + step):
        output = stored(x.astype(F) / F(root)) * weight.astype(F)
        ulpwatch.assert_op("rms_norm", {"x": x, "weight": weight}, output.astype(dtype), params)


def test_a_norm_may_not_truncate_its_scale(dtype, draw):
    x = draw(32, 1024)
    scale = truncated(1 / np.sqrt(np.square(x.astype(F)).mean(-1, keepdims=True) + F(1e-6)), dtype)
    assert not ulpwatch.verify("rms_norm", {"x": x}, (x.astype(F) * scale.astype(F)).astype(dtype))


def test_a_sample_is_held_to_the_same_emulation(dtype, draw, stored):
    x = draw(2, 8192, scale=1.3)
    output = x.astype(F) * stored(1 / np.sqrt(np.square(x.astype(F)).mean(-1, keepdims=True) + F(1e-6)))
    ulpwatch.assert_op("rms_norm", {"x": x}, output.astype(dtype), elements_to_validate=5000)


@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "last"), [(1, 32, 128, 500), (64, 4, 64, 64), (16, 4, 128, 30000)]
)
def test_rope_may_round_its_tables_and_products_but_not_truncate(
    tokens, heads, dim, last, dtype, draw, stored
):
    inputs = {"x": draw(tokens, heads, dim), "positions": np.arange(last - tokens, last)}
    angles = inputs["positions"].astype(F)[:, None, None] / F(10000) ** (np.arange(0, dim, 2, dtype=F) / dim)
    first, second = np.split(inputs["x"].astype(F), 2, -1)
    for table, product in ((np.asarray, np.asarray), (stored, np.asarray), (stored, stored)):
        cos, sin = table(np.cos(angles)), table(np.sin(angles))
        halves = product(first * cos) - product(second * sin), product(first * sin) + product(second * cos)
        output = np.concatenate(halves, -1)
        ulpwatch.assert_op("rope", inputs, output.astype(dtype), {"mode": "neox"})
        if product is np.asarray:
            assert not ulpwatch.verify("rope", inputs, truncated(output, dtype), {"mode": "neox"})
